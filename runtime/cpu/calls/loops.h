#pragma once

// Groups of axes that act as one axis of a matrix. Tables of offsets then stand in for strides.

#include <c10/util/SmallVector.h>

#include <cstdint>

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
void list_offsets(const Loops& loops, Stride stride, int64_t first, int64_t count,
                  int64_t* offsets);

// Copies a matrix from the strides `a` to the strides `c`, on this thread or on all.
void copy_rows(const float* from, float* to, const Loops& rows, const Loops& columns, int64_t begin,
               int64_t end);
void copy_matrix(const float* from, float* to, const Loops& rows, const Loops& columns);

}  // namespace torch_ort::runtime::cpu
