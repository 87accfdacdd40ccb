#pragma once

#include "runtime/graph/serialize.h"

namespace torch_ort::runtime::ort {

// Gives every node that the fused kernel can compute to a custom node.
std::vector<graph::CustomNode> fuse(const graph::Graph& graph);

}  // namespace torch_ort::runtime::ort
