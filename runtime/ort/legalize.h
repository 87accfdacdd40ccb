#pragma once

#include "runtime/graph/graph.h"

namespace torch_ort::runtime::ort {

// Whether a node that has a body is better left whole.
bool runs_natively(const graph::Node& node);

// A graph of standard ops that ONNX Runtime has kernels for and computes as PyTorch would. If the
// graph has checks, their status becomes one more output.
graph::Graph legalize(const graph::Graph& graph);

// The same for a model that others will run. They would not look at a status, so a failed check
// makes the run fail instead.
graph::Graph legalize_for_export(const graph::Graph& graph);

}  // namespace torch_ort::runtime::ort
