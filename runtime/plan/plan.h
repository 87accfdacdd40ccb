#pragma once

#include <vector>

#include "runtime/plan/cost.h"
#include "runtime/plan/memory.h"

namespace torch_ort::runtime::plan {

// A graph as a list of steps, with a place in memory for each value that is stored. Its
// sizes may be tracked ones, and it is then right wherever the guards of their table hold.
struct Plan {
  std::vector<Task> steps;
  Memory memory;
  Cost cost;
  Donations donations;  // those that were accepted

  size_t bytes_held() const;  // apart from its routines
};

Plan make_plan(const graph::Graph& graph, const Donations& offered, const Target& target);

}  // namespace torch_ort::runtime::plan
