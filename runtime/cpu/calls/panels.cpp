#include "runtime/cpu/calls/panels.h"

#include "runtime/cpu/kernels/dispatch.h"

namespace torch_ort::runtime::cpu {
namespace {

constexpr int64_t kMostRows = 96;
constexpr int64_t kMostDepth = 512;
constexpr int64_t kStripStep = kMostDepth / 2 + 16;  // in words of pairs
constexpr int64_t kMostFloats = 24 << 10;  // of the panels that all rows go through in turn

template <size_t Count>
const int64_t* list(Range range, int64_t step, std::array<int64_t, Count>& table) {
  for (int64_t i = 0; i < range.count; ++i) table[i] = (range.first + i) * step;
  return table.data();
}

void fill_in_parallel(const Unpacked& from, int64_t words, Arithmetic arithmetic, float* panels,
                      int64_t panel_step) {
  const int64_t columns = count_of(from.columns);
  const int64_t width = Panels::width();
  share_out(divide_up(columns, width), threads_for(words * columns / 2),
            [&](int64_t i, int64_t end) {
              const Range own{i * width, std::min(columns, end * width) - i * width};
              fill_panels(from, {0, words}, own, arithmetic, panels + i * panel_step, panel_step);
            });
}

}  // namespace

void copy_matrix(Matrix from, Matrix to, int64_t rows, int64_t columns) {
  copy_rows(from.data, to.data, {{rows, from.row_step, 0, to.row_step}},
            {{columns, from.column_step, 0, to.column_step}}, 0, rows);
}

int64_t Panels::width() { return kernels().matrices.panel_width; }

int64_t Panels::floats_for(int64_t depth, int64_t columns) {
  return depth * round_up(columns, width());
}

void fill_panels(const Unpacked& from, Range words, Range columns, Arithmetic arithmetic,
                 float* panels, int64_t panel_step) {
  constexpr int64_t kBlock = 256;
  std::array<int64_t, 4 * kBlock> from_depth;
  std::array<int64_t, kBlock> from_columns, to_columns, to_words;
  const int64_t width = Panels::width();
  const int64_t per = per_word(arithmetic);
  Range{0, columns.count}.for_each_block(kBlock, width, [&](Range across) {
    list_offsets(from.columns, &Loop::b, columns.first + across.first, across.count,
                 from_columns.data());
    list_offsets({{kBlock, panel_step}, {width, 1}}, &Loop::a, 0, across.count, to_columns.data());
    Range{0, words.count}.for_each_block(kBlock, 16, [&](Range inner) {
      const int64_t first = (words.first + inner.first) * per;
      const int64_t count = std::min(inner.count * per, count_of(from.depth) - first);
      list_offsets(from.depth, &Loop::b, first, count, from_depth.data());
      kernels().matrices.copy_words({from.data, from_columns.data(), from_depth.data()},
                                    {panels + across.first / width * panel_step, to_columns.data(),
                                     list(inner, width, to_words)},
                                    {across.count, count}, arithmetic, false);
    });
  });
}

Arithmetic float_arithmetic(graph::DType a, graph::DType b) {
  const bool has_pairs = a == graph::DType::BFloat16 && b == a && kernels().matrices.has_pairs;
  return has_pairs ? Arithmetic::Pairs : Arithmetic::Floats;
}

void pack_weight(const graph::Node& /*node*/, Arrays arrays) {
  const auto& [weight, packed] = std::tie(arrays[0], arrays[1]);
  Loops depth;
  for (int64_t i = 0; i + 1 < weight.rank(); ++i)
    depth.push_back({weight.sizes[i], 0, weight.strides[i]});
  const Arithmetic arithmetic = arithmetic_of(weight.data.dtype);
  const int64_t words = count_of(depth) / per_word(arithmetic);
  const int64_t columns = weight.sizes.back();
  float* last = packed.data.floats() + (packed.sizes[0] - 1) * words * Panels::width();
  std::fill_n(last, words * Panels::width(), 0.0F);
  fill_in_parallel({weight.data, depth, {{columns, 0, weight.strides.back()}}}, words, arithmetic,
                   packed.data.floats(), words * Panels::width());
}

void Panels::fill(Matrix b, int64_t rows) const {
  fill_in_parallel({b.data, {{rows, 0, b.row_step}}, {{columns_, 0, b.column_step}}},
                   divide_up(rows, per_word(arithmetic_)), arithmetic_, memory_, words_ * width());
}

void Panels::multiply(const Product& x, int64_t depth, Range columns) const {
  std::array<int64_t, kMostRows> a_rows, c_rows;
  std::array<int64_t, kMostDepth> a_depth;
  std::array<float, kMostRows * kStripStep> strip;
  const int64_t step = width();
  const int64_t per = per_word(arithmetic_);
  const auto next_b = [&](Range across) {
    if (x.upcoming == nullptr) return int64_t{0};
    const bool is_last = across.first + across.count == columns_;
    return is_last ? x.upcoming - (memory_ + across.first * words_) : across.count * words_;
  };
  const auto rows_of_a = [&](Range down, Range inner, const int64_t* offsets) {
    const Grid a{x.a.data + inner.first * x.a.column_step, list(down, x.a.row_step, a_rows),
                 offsets};
    if (per == 1) return a;
    kernels().matrices.copy_words(
        a, {strip.data(), multiples<kMostRows, kStripStep>(), multiples<kMostDepth, 1>()},
        {down.count, inner.count}, arithmetic_, false);
    return Grid{strip.data(), multiples<kMostRows, 2 * kStripStep>(), multiples<kMostDepth, 2>()};
  };
  Range{0, depth}.for_each_block(kMostDepth, 8, [&](Range inner) {
    const int64_t* offsets = x.a.column_step == 1
                                 ? multiples<kMostDepth, 1>()
                                 : list({0, inner.count}, x.a.column_step, a_depth);
    const int64_t words = divide_up(inner.count, per);
    columns.for_each_block(std::max(step, kMostFloats / words), step, [&](Range across) {
      Range{0, x.rows}.for_each_block(kMostRows, MatrixKernels::kRowsAtOnce, [&](Range down) {
        kernels().matrices.multiply(
            {.arithmetic = arithmetic_,
             .a = rows_of_a(down, inner, offsets),
             .b = memory_ + across.first * words_ + inner.first / per * step,
             .panel_step = words_ * step,
             .next_b = next_b(across),
             .c = x.c.data.floats() + across.first,
             .c_rows = list(down, x.c.row_step, c_rows),
             .extent = {down.count, across.count},
             .depth = words,
             .adds = x.adds || inner.first != 0,
             .factor = x.factor});
      });
    });
  });
}

}  // namespace torch_ort::runtime::cpu
