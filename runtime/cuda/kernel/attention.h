#pragma once

#include "runtime/cuda/kernel/code.h"
#include "runtime/plan/tasks.h"

namespace torch_ort::runtime::cuda {

// The kernel of device/attention.cuh, for a node that plan/few_queries.h has marked for it.
KernelCode print_attention(const plan::LibraryCall& call);

}  // namespace torch_ort::runtime::cuda
