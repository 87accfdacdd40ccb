#pragma once

#include "runtime/plan/tasks.h"

namespace torch_ort::runtime::plan {

// What one run of a plan asks of the machine.
struct Cost {
  int64_t launches = 0;
  graph::Dim kernel_bytes;  // that the launches load and store
  int64_t library_calls = 0;
  graph::Dim library_bytes;  // of their operands and results
  graph::Dim library_flops;
};

Cost cost_of(const std::vector<Task>& steps);

}  // namespace torch_ort::runtime::plan
