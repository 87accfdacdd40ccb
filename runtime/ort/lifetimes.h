#pragma once

#include "runtime/executor.h"

namespace torch_ort::runtime::ort {

// The buffers of a model whose nodes run one by one, as they are written. ONNX Runtime does not
// tell what it allocates, and may reorder or merge nodes.
std::vector<Lifetime> lifetimes(const graph::Graph& graph);

}  // namespace torch_ort::runtime::ort
