#pragma once

#include "runtime/cuda/kernel/code.h"

namespace torch_ort::runtime::cuda {

// A failed check sets its int32 in the `status` buffer.
KernelCode print_kernel(const plan::Body& body, plan::BufferId status);

}  // namespace torch_ort::runtime::cuda
