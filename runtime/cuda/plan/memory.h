#pragma once

#include "runtime/cuda/plan/plan.h"

namespace torch_ort::runtime::cuda {

// Gives each buffer that the steps use a home. Those whose lives do not overlap share scratch.
void plan_memory(const graph::Graph& graph, const std::vector<Placement>& placements, Plan& plan);

}  // namespace torch_ort::runtime::cuda
