#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace torch_ort::runtime {

// For a stack that may hold the only references to its tensors. PyTorch 2.11 drops an op's
// arguments before it pushes several results that refer to them, as those of an `out` form do.
inline void call_boxed(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const bool returns_arguments = op.schema().returns().size() > 1 && op.schema().is_mutable();
  const torch::jit::Stack kept = returns_arguments ? stack : torch::jit::Stack();
  op.callBoxed(stack);
}

}  // namespace torch_ort::runtime
