#pragma once

// The planner's target for a GPU, and the launches that its plans become.

#include <string>
#include <vector>

#include "runtime/cuda/kernel/source.h"
#include "runtime/plan/plan.h"

namespace torch_ort::runtime::cuda {

plan::Target gpu_target(std::vector<plan::LibraryOp> library);

struct Launch {
  size_t kernel;  // in KernelPlan::sources
  Grid grid;
  std::vector<Word> words;
};

struct KernelPlan : plan::Plan {
  // `planned` must have been made for gpu_target().
  explicit KernelPlan(plan::Plan planned);

  size_t bytes_held() const;

  std::vector<std::string> sources;
  std::vector<Launch> launches;  // one for each step that is not a library call
  bool is_replayable = true;     // unless a call needs a scalar on the host
};

}  // namespace torch_ort::runtime::cuda
