#pragma once

#include <ATen/core/Tensor.h>

#include <array>

namespace torch_ort::backend {

// All of a thread's and the process's settings that change which ops a call records.
using Modes = std::array<int64_t, 7>;

Modes current_modes();

// A hash of the current modes, and of the arguments' types, layouts and shared memory. It is 0
// where something must see each op, such as a dispatch mode, a transform, checkpointing or another
// capture.
int64_t signature_of(at::TensorList arguments);

}  // namespace torch_ort::backend
