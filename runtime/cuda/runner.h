#pragma once

#include <c10/core/Device.h>

#include <vector>

#include "runtime/cuda/device/kernel_cache.h"
#include "runtime/cuda/kernel/launches.h"

namespace torch_ort::runtime::cuda {

// What one pass over a plan's steps works on.
struct Pass {
  c10::Device memory;
  std::span<const int64_t> sizes;  // the values of the plan's sizes
  std::vector<int64_t> addresses;  // of each buffer, apart from those that are allocated on the way
  std::span<const int64_t> scalars;  // on the host; only a call that draws looks at them
  const Turnover* turnover = nullptr;
  bool is_capturing = false;
};

// Issues some of a plan's steps, and returns without waiting for them.
void run_steps(const KernelPlan& plan, const Kernels& kernels, const Piece& piece, Pass& pass);

// Appends the parameters of a launch.
void evaluate_words(const Launch& launch, const Pass& pass, std::vector<int64_t>& parameters);

}  // namespace torch_ort::runtime::cuda
