#pragma once

#include <c10/core/Device.h>

#include <vector>

#include "runtime/cuda/device/kernel_cache.h"
#include "runtime/cuda/kernel/launches.h"

namespace torch_ort::runtime::cuda {

// What one pass over a plan's steps works on.
struct Pass {
  c10::Device memory;
  std::vector<int64_t> addresses;    // of each buffer, apart from those that library calls allocate
  std::span<const int64_t> scalars;  // on the host; a replayable plan does not look at them
  bool is_capturing = false;
};

// Issues the steps of a plan, and returns without waiting for them.
void run_steps(const KernelPlan& plan, const Kernels& kernels, Pass pass);

}  // namespace torch_ort::runtime::cuda
