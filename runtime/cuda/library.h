#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "runtime/graph/graph.h"

namespace torch_ort::runtime::cuda {

using Tensors = std::vector<at::Tensor>;

// What a call may depend on besides its operands.
struct CallState {
  bool is_capturing = false;
  std::optional<std::pair<int64_t, int64_t>> draw;  // a seed and an offset
};

// Computes a node with ATen: cuBLAS, cuDNN and fused attention on a GPU. The ops that have an out
// variant write to `result`, and the others return new tensors.
Tensors call_library(const graph::Node& node, Tensors operands, at::Tensor result,
                     const CallState& state);

}  // namespace torch_ort::runtime::cuda
