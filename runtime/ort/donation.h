#pragma once

#include "runtime/executor.h"

namespace torch_ort::runtime::ort {

// The donations that are safe in whatever order ONNX Runtime runs, and however it fuses, the nodes.
Donations safe_donations(const graph::Graph& graph, const Donations& offered);

}  // namespace torch_ort::runtime::ort
