#pragma once

#include <vector>

#include "runtime/graph/graph.h"

namespace torch_ort::runtime::ort {

// The inputs that ONNX Runtime would pack or fold if they were constants, in their order.
std::vector<size_t> find_weights(const graph::Graph& graph);

}  // namespace torch_ort::runtime::ort
