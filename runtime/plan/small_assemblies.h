#pragma once

#include <optional>

#include "runtime/graph/builder.h"

namespace torch_ort::runtime::plan {

// The attribute of a scatter of one slice that leaves out the elements whose indices are negative.
// Only the CUDA executor takes it.
inline constexpr std::string_view kMaySkip = "may_skip";

// A rewriter. Two small halves that are joined along the last axis, as in a rotary embedding,
// become a choice between them, which needs no launch of its own.
std::optional<graph::Value> select_halves(const graph::Node& node, const graph::Values& inputs);

// A rewriter. A scatter with one index along its axis, such as a token's write into a static cache,
// never writes an element twice. It becomes a Put, which is a generated kernel.
std::optional<graph::Value> put_one_slice(const graph::Node& node, const graph::Values& inputs);

}  // namespace torch_ort::runtime::plan
