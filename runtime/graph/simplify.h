#pragma once

#include <optional>

#include "runtime/graph/builder.h"

namespace torch_ort::graph {

// A simpler value that is exactly equal to `node`, if there is one. This is what cancels the views
// between one op's write and the next op's read, and what keeps empty tensors from the executors.
std::optional<Value> simplify(Builder& g, const Node& node, const Values& inputs);

bool is_constant(Value value, double number);

}  // namespace torch_ort::graph
