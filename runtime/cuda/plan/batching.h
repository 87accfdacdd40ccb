#pragma once

#include <variant>
#include <vector>

#include "runtime/cuda/plan/plan.h"

namespace torch_ort::runtime::cuda {

// Kernel parts that do not depend on each other, even if they write the same buffer.
using Parts = std::vector<KernelPart>;
using Task = std::variant<Parts, LibraryCall>;

// A plan with its sources and steps set. Independent parts with the same source share a launch,
// which is what makes an update of hundreds of tensors a handful of launches.
Plan batch_tasks(std::vector<Task> tasks);

}  // namespace torch_ort::runtime::cuda
