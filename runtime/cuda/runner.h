#pragma once

#include <vector>

#include "runtime/cuda/device/kernel_cache.h"
#include "runtime/cuda/kernel/launches.h"
#include "runtime/run/pass.h"

namespace torch_ort::runtime::cuda {

using run::Pass;

// Issues some of a plan's steps, and returns without waiting for them.
void run_steps(const KernelPlan& plan, const Kernels& kernels, const Piece& piece, Pass& pass);

// Appends the parameters of a launch.
void evaluate_words(const Launch& launch, const Pass& pass, std::vector<int64_t>& parameters);

}  // namespace torch_ort::runtime::cuda
