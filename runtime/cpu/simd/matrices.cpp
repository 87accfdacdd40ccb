// The block of a product that fits the registers.

#include <functional>

#include "runtime/cpu/simd/simd.h"

namespace torch_ort::runtime::cpu::CPU_CAPABILITY {
namespace {

// The sums take three quarters of the registers.
constexpr int64_t kBlockRows = MatrixKernels::kRowsAtOnce;
constexpr int64_t kPanelVectors = kVectorBytes == 64 ? 4 : 2;
constexpr int64_t kPanelWidth = kPanelVectors * kLanes;
constexpr int64_t kMostDotColumns = kLanes / 4;

using RowsOfA = std::array<const float*, kBlockRows>;

template <int64_t Rows, int64_t Vectors>
[[gnu::flatten]] void multiply_block(const BlockProduct& product, int64_t row, int64_t column,
                                     const RowsOfA& present, const RowsOfA& upcoming) {
  std::array<const float*, Rows> a;
  std::array<std::array<Floats, Vectors>, Rows> sums;
  unroll<Rows>([&](auto i) {
    a[i] = present[i];
    unroll<Vectors>([&](auto v) {
      sums[i][v] = Floats{};
      __builtin_prefetch(product.c + product.c_rows[row + i] + column + v * kLanes, 1);
    });
  });
  const int64_t panel_step = product.panel_step;
  const float* b = product.b + column / kPanelWidth * panel_step;
  const int64_t* offsets = product.a.columns;
  const auto step = [&](int64_t offset) {
    std::array<Floats, Vectors> factors;
    unroll<Vectors>([&](auto v) {
      factors[v] = load(b + v / kPanelVectors * panel_step + v % kPanelVectors * kLanes);
    });
    b += kPanelWidth;
    unroll<Rows>([&](auto i) {
      const Floats element = splat(a[i][offset]);
      unroll<Vectors>([&](auto v) { sums[i][v] += element * factors[v]; });
    });
  };
  const int64_t* end = offsets + product.depth;
  // Four strips of rows each ask for a quarter of the next panel.
  const float* ahead =
      b + product.next_b + row / kBlockRows % 4 * (product.depth / 4) * kPanelWidth;
  // A line of the cache lasts for two turns, and each turn asks for half of the rows.
  for (int64_t half = 0; end - offsets >= 8; offsets += 8, half = 3 - half) {
    unroll<3>([&](auto i) { __builtin_prefetch(upcoming[half + i] + *offsets, 0, 2); });
    unroll<kPanelWidth / 8>([&](auto line) { __builtin_prefetch(ahead + 16 * line, 0, 2); });
    ahead += 2 * kPanelWidth;
    unroll<8>([&](auto k) { step(offsets[k]); });
  }
  for (; offsets != end; ++offsets) step(*offsets);
  const int64_t last = std::min(kLanes, product.extent.columns - column - (Vectors - 1) * kLanes);
  const bool adds = product.adds;
  unroll<Rows>([&](auto i) {
    float* c = product.c + product.c_rows[row + i] + column;
    unroll<Vectors>([&](auto v) {
      const int64_t lanes = v + 1 == Vectors ? last : kLanes;
      store(c + v * kLanes, adds ? sums[i][v] + load(c + v * kLanes, lanes) : sums[i][v], lanes);
    });
  });
}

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
  static constexpr auto kBlocks = []<size_t... Index>(std::index_sequence<Index...>) {
    return std::array{&multiply_block<Index / kPanelVectors + 1, Index % kPanelVectors + 1>...};
  }(std::make_index_sequence<kBlockRows * kPanelVectors>());
  const int64_t rows = product.extent.rows;
  const int64_t columns = product.extent.columns - product.dot_columns;
  const Grid& a = product.a;
  std::array<Line, kBlockRows> copies;
  std::array<Line, kMostDotColumns> dotted;
  for (int64_t i = 0; i < product.dot_columns; ++i) copy_column(product, columns + i, dotted[i]);
  for (int64_t row = 0; row < rows; row += kBlockRows) {
    RowsOfA present;
    RowsOfA upcoming;
    for (int64_t i = 0; i < kBlockRows; ++i) {
      present[i] = a.data.floats() + a.rows[std::min(rows - 1, row + i)];
      upcoming[i] = a.data.floats() + a.rows[std::min(rows - 1, row + kBlockRows + i)];
      if (!product.copies_rows) continue;
      std::copy_n(present[i] + *a.columns, product.depth, copies[i].data());
      present[i] = copies[i].data() - *a.columns;
    }
    int64_t column = 0;
    // Eight sums are the fewest that keep the multipliers busy, so few rows take several panels.
    for (; rows - row == 1 && column + 8 * kLanes <= columns; column += 8 * kLanes) {
      multiply_block<1, 8>(product, row, column, present, upcoming);
    }
    for (; rows - row == 2 && column + 4 * kLanes <= columns; column += 4 * kLanes) {
      multiply_block<2, 4>(product, row, column, present, upcoming);
    }
    for (; column < columns; column += kPanelWidth) {
      const int64_t vectors = std::min(kPanelVectors, (columns - column + kLanes - 1) / kLanes);
      kBlocks[(std::min(kBlockRows, rows - row) - 1) * kPanelVectors + vectors - 1](
          product, row, column, present, upcoming);
    }
    for (int64_t i = 0; i < product.dot_columns; ++i) {
      multiply_column(product, row, columns + i, present, dotted[i]);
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
  return {kLanes, kPanelWidth, kMostDotColumns, copy_grid, multiply,
          add,    scale,       sum_bag,         score_bag};
}

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
