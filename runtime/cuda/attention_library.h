#pragma once

#include "runtime/cuda/library.h"

namespace torch_ort::runtime::cuda {

// The results of Attention or AttentionGrad, from the kernel that the planner chose.
Tensors call_attention(const graph::Node& node, Tensors operands, const CallState& state);

}  // namespace torch_ort::runtime::cuda
