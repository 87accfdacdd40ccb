#pragma once

// Eager PyTorch raises for a bad index in the forward pass, and so never begins the backward one.
// Here backward() raises, and leaves the gradients as they were before it.

#include "backend/lazy/tape.h"

namespace torch_ort::backend {

// For each op that is about to be recorded while something is in doubt.
void watch_backward();

// Whether it is an "ort" tensor that has no value.
bool is_lost(const at::Tensor& tensor);

}  // namespace torch_ort::backend
