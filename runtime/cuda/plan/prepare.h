#pragma once

#include "runtime/cuda/plan/attention_kernels.h"

namespace torch_ort::runtime::cuda {

// Whether ATen's kernels compute this op, as opposed to generated ones. Nothing elementwise does.
bool is_library_call(graph::Op op);

// The library calls on images, whose results are channels-last if an operand is.
inline bool is_windowed(graph::Op op) {
  using enum graph::Op;
  return op == Conv || op == ConvGradInput || op == ConvGradWeight || op == MaxPool;
}

// A graph of ops that the planner knows, with long reductions done in two stages.
graph::Graph prepare(const graph::Graph& graph, AttentionSupport attention);

}  // namespace torch_ort::runtime::cuda
