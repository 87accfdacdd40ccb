#pragma once

// What follows a product or a convolution is done either by the library call, or by the generated
// kernel that reads its result.

#include <optional>

#include "runtime/graph/builder.h"

namespace torch_ort::runtime::plan {

// The attribute that names the op which a call applies to its result.
inline constexpr std::string_view kEpilogue = "epilogue";
inline bool has_epilogue(const graph::Node& node) { return node.find(kEpilogue) != nullptr; }

// Moves a Relu into the convolution or the Gemm before it, and a Gelu with tanh into a Gemm.
graph::Graph fuse_epilogues(const graph::Graph& graph);

// A rewriter, which leaves a convolution's bias to the body that follows. ATen would add it in a
// pass of its own.
std::optional<graph::Value> separate_bias(const graph::Node& node, const graph::Values& inputs);

}  // namespace torch_ort::runtime::plan
