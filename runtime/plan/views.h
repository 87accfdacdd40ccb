#pragma once

// How views see memory.

#include <optional>

#include "runtime/plan/target.h"

namespace torch_ort::runtime::plan {

// Where a value is in memory, if it is stored at all. A view shares the buffer of its input.
struct Placement {
  BufferId buffer = 0;
  graph::Shape strides;  // in elements
  graph::Dim offset;
};

// Where a view is, given the sizes and the place of its input. Only a Reshape may have no answer.
std::optional<Placement> view_of(const graph::Node& view, const graph::Shape& sizes,
                                 Placement input);

// The strides that show the same memory in another shape, if there are any.
std::optional<graph::Shape> reshaped_strides(const graph::Shape& sizes, const graph::Shape& strides,
                                             const graph::Shape& target);

// The strides with which `sizes` broadcast to a shape of `rank` axes.
graph::Shape broadcast_strides(const graph::Shape& sizes, const graph::Shape& strides, size_t rank);

// Those of axes of size 1 do not count.
bool are_same_strides(const graph::Shape& sizes, const graph::Shape& a, const graph::Shape& b);

// Whether it is a view that shows each element of its input once.
constexpr bool only_reorders(graph::Op op) {
  return op == graph::Op::Reshape || op == graph::Op::Transpose;
}

// Whether the result is the first operand, with some elements changed.
constexpr bool is_partial_write(graph::Op op) {
  return op == graph::Op::StridedWrite || op == graph::Op::ScatterElements || op == graph::Op::Put;
}

}  // namespace torch_ort::runtime::plan
