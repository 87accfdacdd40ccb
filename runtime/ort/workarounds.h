#pragma once

#include "runtime/graph/graph.h"

namespace torch_ort::runtime::ort {

// Rewrites the nodes for which ONNX Runtime has no kernel, or one that disagrees with PyTorch. With
// `fuses`, those that the custom op will compute are left alone.
graph::Graph fit_kernels(const graph::Graph& graph, bool fuses);

}  // namespace torch_ort::runtime::ort
