#include "runtime/cpu/calls/loops.h"

#include <algorithm>
#include <array>

#include "runtime/cpu/kernels/dispatch.h"
#include "runtime/cpu/kernels/workspace.h"

namespace torch_ort::runtime::cpu {

int64_t count_of(const Loops& loops) {
  int64_t count = 1;
  for (const Loop& loop : loops) count *= loop.size;
  return count;
}

Loops merged(const Loops& loops) {
  Loops fewer;
  for (Loop loop : loops) {
    if (loop.size == 1) continue;
    const auto continues = [&](Stride stride) {
      return fewer.back().*stride == loop.*stride * loop.size;
    };
    if (!fewer.empty() && continues(&Loop::a) && continues(&Loop::b) && continues(&Loop::c)) {
      loop.size *= fewer.pop_back_val().size;
    }
    fewer.push_back(loop);
  }
  if (fewer.empty()) fewer.push_back({1, 1, 1, 1});
  return fewer;
}

void follow(Loops& loops, Stride stride) {
  std::ranges::stable_sort(loops, std::greater(),
                           [&](const Loop& loop) { return std::abs(loop.*stride); });
}

void list_offsets(const Loops& loops, Stride stride, int64_t first, int64_t count,
                  int64_t* offsets) {
  if (count == 0) return;
  c10::SmallVector<int64_t, 4> at(loops.size());
  int64_t offset = 0;
  for (size_t i = loops.size(); i-- > 0; first /= loops[i].size) {
    at[i] = first % loops[i].size;
    offset += at[i] * loops[i].*stride;
  }
  const int64_t step = loops.back().*stride;
  while (true) {
    const int64_t run = std::min(count, loops.back().size - at.back());
    for (int64_t i = 0; i < run; ++i, offset += step) *offsets++ = offset;
    count -= run;
    if (count == 0) return;
    at.back() += run;
    for (size_t i = loops.size() - 1; at[i] == loops[i].size; --i) {
      offset += loops[i - 1].*stride - std::exchange(at[i], 0) * loops[i].*stride;
      ++at[i - 1];
    }
  }
}

void copy_rows(Elements from, Elements to, const Loops& rows, const Loops& columns, int64_t begin,
               int64_t end) {
  constexpr int64_t kBlock = 256;
  std::array<int64_t, kBlock> from_rows, from_columns, to_rows, to_columns;
  const int64_t width = count_of(columns);
  for (int64_t column = 0; column < width; column += kBlock) {
    const int64_t across = std::min(kBlock, width - column);
    list_offsets(columns, &Loop::a, column, across, from_columns.data());
    list_offsets(columns, &Loop::c, column, across, to_columns.data());
    for (int64_t row = begin; row < end; row += kBlock) {
      const int64_t down = std::min(kBlock, end - row);
      list_offsets(rows, &Loop::a, row, down, from_rows.data());
      list_offsets(rows, &Loop::c, row, down, to_rows.data());
      kernels().matrices.copy({from, from_rows.data(), from_columns.data()},
                              {to, to_rows.data(), to_columns.data()}, {down, across});
    }
  }
}

void copy_in_parallel(Elements from, Elements to, const Loops& rows, const Loops& columns) {
  const Loops down = merged(rows);
  const Loops across = merged(columns);
  share_out(count_of(rows), threads_for(count_of(rows) * count_of(columns) / 2),
            [&](int64_t begin, int64_t end) { copy_rows(from, to, down, across, begin, end); });
}

}  // namespace torch_ort::runtime::cpu
