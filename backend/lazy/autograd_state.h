#pragma once

// What autograd is doing while an op is recorded.

#include "backend/lazy/trace.h"

namespace torch_ort::backend {

// Whether it keeps the call for a backward pass.
bool is_differentiated(const OpCall& call);
// Whether this is a backward pass, and not a part of the forward one that it runs again.
bool is_differentiating();
// Whether this is one of PyTorch's own derivatives, whose indices the forward pass has checked.
bool is_in_built_in_derivative();

// Makes this thread run its own backward passes, as it does for cpu tensors: autograd has no thread
// for the device. Such a thread would also start a second team of OpenMP threads. With more of
// those than cores, all sleep between loops, and a training step can take twice as long.
void keep_backward_on_this_thread();

}  // namespace torch_ort::backend
