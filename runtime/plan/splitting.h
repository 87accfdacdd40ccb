#pragma once

#include <optional>

#include "runtime/graph/builder.h"

namespace torch_ort::runtime::plan {

// A rewriter. It does a reduction of few, long rows in two stages, so that the first has many rows:
//
//   sum(x[1000000])  ->  sum(sum(x[400, 2500], axis 1))
std::optional<graph::Value> split_reduction(graph::Builder& g, const graph::Node& node,
                                            const graph::Values& inputs);

// `x`, made longer along an axis with `filling`, or else with its last element. It is a gather, so
// it needs no kernel of its own.
graph::Value lengthen(graph::Value x, int64_t axis, const graph::Dim& size,
                      std::optional<graph::Number> filling);

}  // namespace torch_ort::runtime::plan
