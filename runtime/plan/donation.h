#pragma once

#include "runtime/executor.h"
#include "runtime/plan/tasks.h"

namespace torch_ort::runtime::plan {

// The donations for which nothing reads the input once its element has been overwritten. The part
// that writes such an output is marked as writing the input too, so that it stays behind its
// readers.
Donations accept_donations(const graph::Graph& graph, const std::vector<Placement>& placements,
                           const Donations& offered, std::vector<Task>& tasks);

}  // namespace torch_ort::runtime::plan
