#pragma once

#include "runtime/plan/tasks.h"

namespace torch_ort::runtime::plan {

// What one run of a plan asks of the machine.
struct Cost {
  int64_t launches = 0;
  int64_t kernel_bytes = 0;  // that the launches load and store
  int64_t library_calls = 0;
  int64_t library_bytes = 0;  // of their operands and results
  int64_t library_flops = 0;
};

Cost cost_of(const graph::Graph& graph, const std::vector<Task>& steps, const Target& target);

}  // namespace torch_ort::runtime::plan
