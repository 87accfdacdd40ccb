#pragma once

#include <optional>

#include "runtime/graph/builder.h"

namespace torch_ort::runtime::plan {

// A rewriter. A write into a view arrives as a changed copy of the view, which is then written
// back:
//
//   StridedWrite(cache, Scatter(cache[layer], index, key))   becomes   Scatter(cache, index', key)
//
// The one write that is left can be done in place, and touches only the elements that change.
std::optional<graph::Value> write_through_window(graph::Builder& g, const graph::Node& node,
                                                 const graph::Values& inputs);

// A rewriter. The gradient of a slice is that slice in zeros, and a loop over slices adds many:
//
//   total + StridedWrite(zeros, x)   becomes   StridedWrite(total, total[slice] + x)
//
// Outside the slice, a negative zero thus keeps its sign.
std::optional<graph::Value> add_into_window(const graph::Node& node, const graph::Values& inputs);

}  // namespace torch_ort::runtime::plan
