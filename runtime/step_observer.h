#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "runtime/graph/graph.h"

namespace torch_ort::runtime {

// One fused body or one library call, as a profile describes it.
struct StepWork {
  enum class Kind : uint8_t {
    Compute,
    Copy,      // it only moves data, or changes its layout
    Fallback,  // PyTorch's kernel, for an op that has no rule
  };

  struct Op {
    graph::OpIndex index;
    int64_t summed_products = 0;  // the terms of a fused body's sums of products
  };

  Kind kind = Kind::Compute;
  std::vector<Op> ops;           // that it computes, the costliest first; a copy may have none
  std::optional<size_t> output;  // one of the graph's that it writes
  int64_t bytes = 0;             // that it loads and stores
  int64_t flops = 0;             // of a library call
};

// Follows the steps of one run. A step is one kernel or library call, and a GPU's kernel may hold
// several bodies. The step has been issued when end_step() is called, but may not have finished.
class StepObserver {
 public:
  virtual ~StepObserver() = default;
  virtual void begin_step(std::vector<StepWork> work) = 0;
  // `copied_bytes` are those of the operands and results that a library call had to copy.
  virtual void end_step(int64_t copied_bytes) = 0;
};

}  // namespace torch_ort::runtime
