#pragma once

#include <c10/core/Device.h>

#include <vector>

#include "runtime/cuda/device/kernel_cache.h"
#include "runtime/cuda/plan/plan.h"

namespace torch_ort::runtime::cuda {

// Issues the steps of a plan, and returns without waiting for them. `addresses` has the address of
// each buffer, apart from those that library calls allocate.
void run_steps(const Plan& plan, const Kernels& kernels, c10::Device memory,
               std::vector<int64_t> addresses);

}  // namespace torch_ort::runtime::cuda
