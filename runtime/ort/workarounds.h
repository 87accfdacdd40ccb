#pragma once

#include "runtime/graph/graph.h"

namespace torch_ort::runtime::ort {

// Rewrites the nodes for which ONNX Runtime has no kernel, or one that disagrees with PyTorch.
graph::Graph fit_kernels(const graph::Graph& graph);

}  // namespace torch_ort::runtime::ort
