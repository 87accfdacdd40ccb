#pragma once

#include "runtime/graph/graph.h"

namespace torch_ort::runtime::cuda {

struct Plan;

// What one run of a plan asks of a GPU.
struct Cost {
  int64_t launches = 0;
  int64_t kernel_bytes = 0;  // that the launches load and store
  int64_t library_calls = 0;
  int64_t library_bytes = 0;  // of their operands and results
  int64_t library_flops = 0;
};

// The multiplications and additions of a product, a convolution or an attention. 0 for other ops.
int64_t flops_of(const graph::Graph& graph, const graph::Node& node);

// Fills in all of the plan's cost but `kernel_bytes`, which only a kernel's body can tell.
void count_cost(const graph::Graph& graph, Plan& plan);

}  // namespace torch_ort::runtime::cuda
