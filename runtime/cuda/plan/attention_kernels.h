#pragma once

#include "runtime/graph/graph.h"

namespace torch_ort::runtime::cuda {

// What ATen's fused attention kernels can do in training.
enum class AttentionSupport : uint8_t { None, WithoutDropout, Full };

// Gives the attribute "kernel" to each Attention and AttentionGrad that a library call can run:
// "flash", "efficient", or "any" where nothing but the output is needed. A kernel draws its dropout
// in its own way, so the choice depends only on what a forward and its backward node share.
graph::Graph choose_attention_kernels(graph::Graph graph, AttentionSupport support);

}  // namespace torch_ort::runtime::cuda
