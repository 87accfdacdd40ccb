#include "runtime/plan/cost.h"

namespace torch_ort::runtime::plan {

Cost cost_of(const std::vector<Task>& steps) {
  Cost cost;
  for (const Task& step : steps) {
    if (const auto* parts = std::get_if<Parts>(&step)) {
      ++cost.launches;
      for (const Part& part : *parts) cost.kernel_bytes += part.bytes;
      continue;
    }
    const auto& call = std::get<LibraryCall>(step);
    ++cost.library_calls;
    cost.library_flops += call.flops;
    cost.library_bytes += call.bytes;
  }
  return cost;
}

}  // namespace torch_ort::runtime::plan
