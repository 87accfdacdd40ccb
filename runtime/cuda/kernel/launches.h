#pragma once

// The planner's target for a GPU, and the launches that its plans become.

#include <string>
#include <vector>

#include "runtime/cuda/kernel/code.h"
#include "runtime/plan/plan.h"

namespace torch_ort::runtime::cuda {

plan::Target gpu_target(std::vector<plan::LibraryOp> library);

struct Launch {
  size_t kernel;  // in KernelPlan::sources
  Grid grid;
  std::vector<Word> words;
};

// Steps that can be replayed together, or one call that needs the host and so cannot.
struct Piece {
  size_t first_step = 0;
  size_t end_step = 0;
  size_t first_launch = 0;
  size_t end_launch = 0;
};

struct KernelPlan : plan::Plan {
  // `planned` must have been made for gpu_target().
  explicit KernelPlan(plan::Plan planned);

  size_t bytes_held() const;
  Piece whole() const { return {0, steps.size(), 0, launches.size()}; }

  std::vector<std::string> sources;
  std::vector<Launch> launches;  // one for each step that is not a library call
  std::vector<Piece> pieces;
};

}  // namespace torch_ort::runtime::cuda
