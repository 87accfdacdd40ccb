#pragma once

// Bags of indices. Each runs from its start to the next one's, and the last to the end.

#include <optional>

#include "runtime/graph/builder.h"

namespace torch_ort::graph {

// The bag of each of `count` indices.
Value bags_of(Value starts, const Dim& count);

// The sum of each bag's rows of `weight`, each times its factor, in the compute type.
Value bag_sums(Value weight, Value rows, Value starts, std::optional<Value> factors);
Value bag_sums_body(const Node& node, const Values& inputs);

}  // namespace torch_ort::graph
