#pragma once

#include <optional>

#include "runtime/graph/builder.h"
#include "runtime/plan/target.h"

namespace torch_ort::runtime::plan {

// A rewriter, for an Attention node of which only the output is needed. For a few queries, as in
// decoding, attention is a read of the keys and one of the values. Two reductions do that, with
// any length, and with shared heads left where they are. A long cache takes a third.
std::optional<graph::Value> attend_by_reductions(const graph::Node& node,
                                                 const graph::Values& inputs, const Target& target);

}  // namespace torch_ort::runtime::plan
