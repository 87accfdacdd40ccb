// Products of floats.

#include <functional>

#include "runtime/cpu/simd/blocks.h"

namespace torch_ort::runtime::cpu::CPU_CAPABILITY {
namespace {

constexpr int64_t kMostDotColumns = kLanes / 4;

using RowsOfA = std::array<const float*, kBlockRows>;
using Line = std::array<float, BlockProduct::kMostDepth + 16>;

// One column of the result, from a copy of that column of `b`.
[[gnu::flatten]] void multiply_column(const BlockProduct& product, int64_t row, int64_t column,
                                      const RowsOfA& a, const Line& b) {
  std::array<Floats, kBlockRows> sums{};
  const int64_t first = *product.a.columns;
  for_each_vector(product.depth, [&](int64_t k, auto... lanes) {
    const Floats factors = load(&b[k], lanes...);
    unroll<kBlockRows>([&](auto i) { sums[i] += load(a[i] + first + k, lanes...) * factors; });
  });
  unroll<kBlockRows>([&](auto i) {
    if (row + i >= product.extent.rows) return;
    float& c = product.c[product.c_rows[row + i] + column];
    c = fold_lanes<float>(sums[i], std::plus<>()) + (product.adds ? c : 0);
  });
}

void copy_column(const BlockProduct& product, int64_t column, Line& to) {
  const float* b = product.b + column / kPanelWidth * product.panel_step + column % kPanelWidth;
  for (int64_t k = 0; k < product.depth; ++k) to[k] = b[k * kPanelWidth];
}

void multiply(const BlockProduct& product) {
  if (product.arithmetic != Arithmetic::Floats) return multiply_words(product);
  const int64_t columns = product.extent.columns - product.dot_columns;
  const int64_t first = *product.a.columns;
  std::array<Line, kBlockRows> copies;
  std::array<Line, kMostDotColumns> dotted;
  for (int64_t i = 0; i < product.dot_columns; ++i) copy_column(product, columns + i, dotted[i]);
  for (int64_t row = 0; row < product.extent.rows; row += kBlockRows) {
    Strip<FloatProducts> strip(product, row);
    for (int64_t i = 0; product.copies_rows && i < kBlockRows; ++i) {
      std::copy_n(strip.present[i] + first, product.depth, copies[i].data());
      strip.present[i] = copies[i].data() - first;
    }
    strip.multiply(columns);
    for (int64_t i = 0; i < product.dot_columns; ++i) {
      multiply_column(product, row, columns + i, strip.present, dotted[i]);
    }
  }
}

void add(float* total, const float* part, int64_t count) {
  for (int64_t i = 0; i < count; ++i) total[i] += part[i];
}

void scale(float* x, float factor, int64_t count) {
  for (int64_t i = 0; i < count; ++i) x[i] *= factor;
}

}  // namespace

MatrixKernels matrix_kernels() {
  return {kLanes,   kPanelWidth, kMostDotColumns, has_pairs(), copy_grid, copy_words,
          multiply, add,         scale,           sum_bag,     score_bag};
}

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
