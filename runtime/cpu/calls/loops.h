#pragma once

// Groups of axes that act as one axis of a matrix. Tables of offsets then stand in for strides.

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <array>
#include <cstdint>

#include "runtime/cpu/kernels/elements.h"
#include "runtime/cpu/kernels/workspace.h"

namespace torch_ort::runtime::cpu {

// An axis, with its stride in up to three arrays.
struct Loop {
  int64_t size;
  int64_t a = 0;
  int64_t b = 0;
  int64_t c = 0;
};

using Loops = c10::SmallVector<Loop, 4>;  // outermost first
using Stride = int64_t Loop::*;

int64_t count_of(const Loops& loops);
// The same elements in the same order, in as few loops as can be, and at least one.
Loops merged(const Loops& loops);
// Puts the loops in the order of one array's memory.
void follow(Loops& loops, Stride stride);
void list_offsets(const Loops& loops, Stride stride, int64_t first, int64_t count,
                  int64_t* offsets);

// The offsets of an axis whose stride is known beforehand.
template <size_t Count, int64_t Step>
const int64_t* multiples() {
  static constexpr std::array<int64_t, Count> kTable = [] {
    std::array<int64_t, Count> table{};
    for (size_t i = 0; i < Count; ++i) table[i] = static_cast<int64_t>(i) * Step;
    return table;
  }();
  return kTable.data();
}

struct Range {
  int64_t first;
  int64_t count;

  // It is cut at multiples.
  static Range part(int64_t size, int64_t index, int64_t parts, int64_t multiple) {
    const auto bound = [&](int64_t i) {
      return std::min(size, divide_up(size, multiple) * i / parts * multiple);
    };
    return {bound(index), bound(index + 1) - bound(index)};
  }

  template <class Action>
  void for_each_block(int64_t most, int64_t multiple, const Action& action) const {
    if (count == 0) return;
    const int64_t step = even_part(count, most, multiple);
    for (int64_t i = 0; i < count; i += step) action(Range{first + i, std::min(step, count - i)});
  }
};

// Copies a matrix from the strides `a` to the strides `c`, on this thread or on all. One of the two
// has floats.
void copy_rows(Elements from, Elements to, const Loops& rows, const Loops& columns, int64_t begin,
               int64_t end);
void copy_in_parallel(Elements from, Elements to, const Loops& rows, const Loops& columns);

}  // namespace torch_ort::runtime::cpu
