#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "runtime/graph/graph.h"

namespace torch_ort::runtime::cuda {

// Computes a node with ATen, which reaches cuBLASLt, cuDNN and the attention kernels. Returns
// `result` if the op can write into it, and otherwise a new tensor, for which `result` may be null.
at::Tensor call_library(const graph::Node& node, const std::vector<at::Tensor>& operands,
                        at::Tensor result);

}  // namespace torch_ort::runtime::cuda
