#pragma once

#include <vector>

#include "runtime/plan/target.h"

namespace torch_ort::runtime::plan {

// Where a value is in memory, if it is stored at all. A view shares the buffer of its input.
struct Placement {
  BufferId buffer = 0;
  graph::Ints strides;  // in elements
  int64_t offset = 0;
};

// Chooses every value's strides. A result follows the layout of its operands, so that a
// channels-last network has no layout copies, and one that becomes an output is placed right in
// that output's buffer. This appends a copy to the graph for each output where that cannot be.
std::vector<Placement> place_values(graph::Graph& graph, const Target& target);

// How a Transpose, Slice or Expand sees an input that has these strides. The buffer is not set.
Placement view_of(const graph::Node& view, const graph::Ints& sizes, const graph::Ints& strides);

// The strides with which `sizes` broadcast to a shape of `rank` axes.
graph::Ints broadcast_strides(const graph::Ints& sizes, const graph::Ints& strides, size_t rank);

inline graph::Ints sizes_of(const graph::Node& node) { return graph::to_ints(node.type.shape); }

}  // namespace torch_ort::runtime::plan
