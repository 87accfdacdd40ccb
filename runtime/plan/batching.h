#pragma once

#include "runtime/plan/tasks.h"

namespace torch_ort::runtime::plan {

// The steps of a plan. Independent parts whose routines can join each other share a step, which is
// what makes an update of hundreds of tensors a handful of launches. So do a few independent
// neighbours that can be mixed, such as the pieces of two concatenations.
std::vector<Task> batch_tasks(const graph::Graph& graph, const std::vector<Placement>& placements,
                              std::vector<Task> tasks);

}  // namespace torch_ort::runtime::plan
