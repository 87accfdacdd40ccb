#pragma once

#include <optional>

#include "runtime/graph/builder.h"
#include "runtime/plan/target.h"

namespace torch_ort::runtime::plan {

// A rewriter, for an Attention node of which only the output is needed. For a few queries, as in
// decoding, attention is a read of the keys and one of the values, with any length, and with shared
// heads left where they are. The target's own kernel does that in one pass, if it has one.
// Otherwise two reductions do, and a cache that is too long for a block to each head takes a third.
std::optional<graph::Value> attend_to_few(const graph::Node& node, const graph::Values& inputs,
                                          const Target& target);

// Whether that has left the node to the target's kernel.
bool attends_in_one_pass(const graph::Node& node);

// In that kernel, a warp has all the features of a key, and each thread this many.
inline constexpr int64_t kFeaturesPerThread = 8;

}  // namespace torch_ort::runtime::plan
