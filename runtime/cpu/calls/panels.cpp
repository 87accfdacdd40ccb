#include "runtime/cpu/calls/panels.h"

#include "runtime/cpu/kernels/dispatch.h"

namespace torch_ort::runtime::cpu {
namespace {

constexpr int64_t kMostRows = 96;
constexpr int64_t kMostDepth = 512;
constexpr int64_t kMostFloats = 24 << 10;  // of the panels that all rows go through in turn

template <size_t Count>
const int64_t* list(Range range, int64_t step, std::array<int64_t, Count>& table) {
  for (int64_t i = 0; i < range.count; ++i) table[i] = (range.first + i) * step;
  return table.data();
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

void Panels::fill(Matrix b, int64_t rows) const {
  const int64_t step = width();
  const Loops down{{rows, b.row_step, 0, step}};
  share_out(
      divide_up(columns_, step), threads_for(rows * columns_ / 2), [&](int64_t i, int64_t end) {
        const auto copy = [&](int64_t panels, int64_t columns) {
          copy_rows(
              b.data + i * step * b.column_step, memory_ + i * step * depth_, down,
              {{panels, step * b.column_step, 0, step * depth_}, {columns, b.column_step, 0, 1}}, 0,
              rows);
          i += panels;
        };
        copy(std::min(end, columns_ / step) - i, step);
        if (i < end) copy(1, columns_ % step);
      });
}

void Panels::multiply(const Product& x, int64_t depth, Range columns) const {
  std::array<int64_t, kMostRows> a_rows, c_rows;
  std::array<int64_t, kMostDepth> a_depth;
  const int64_t step = width();
  const auto next_b = [&](Range across) {
    if (x.upcoming == nullptr) return int64_t{0};
    const bool is_last = across.first + across.count == columns_;
    return is_last ? x.upcoming - (memory_ + across.first * depth_) : across.count * depth_;
  };
  Range{0, depth}.for_each_block(kMostDepth, 8, [&](Range inner) {
    const int64_t* offsets = x.a.column_step == 1
                                 ? multiples<kMostDepth, 1>()
                                 : list({0, inner.count}, x.a.column_step, a_depth);
    const Elements a = x.a.data + inner.first * x.a.column_step;
    columns.for_each_block(std::max(step, kMostFloats / inner.count), step, [&](Range across) {
      Range{0, x.rows}.for_each_block(kMostRows, MatrixKernels::kRowsAtOnce, [&](Range down) {
        kernels().matrices.multiply({.a = {a, list(down, x.a.row_step, a_rows), offsets},
                                     .b = memory_ + across.first * depth_ + inner.first * step,
                                     .panel_step = depth_ * step,
                                     .next_b = next_b(across),
                                     .c = x.c.data.floats() + across.first,
                                     .c_rows = list(down, x.c.row_step, c_rows),
                                     .extent = {down.count, across.count},
                                     .depth = inner.count,
                                     .adds = x.adds || inner.first != 0});
      });
    });
  });
}

}  // namespace torch_ort::runtime::cpu
