#pragma once

// An op with no rule need not cut the trace if its results' sizes are known. It is recorded like
// any other, and PyTorch's kernel becomes a step of the plan (runtime/graph/kernel_call.h).

#include <ATen/core/dispatch/Dispatcher.h>

namespace torch_ort::backend {

// Replaces the arguments on the stack with the results. Returns false, with the stack as it was, if
// the kernel must run now.
bool try_record_kernel(const c10::OperatorHandle& handle, torch::jit::Stack& stack,
                       c10::Device device);

}  // namespace torch_ort::backend
