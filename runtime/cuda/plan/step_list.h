#pragma once

#include <map>
#include <string>
#include <variant>
#include <vector>

#include "runtime/cuda/plan/plan.h"

namespace torch_ort::runtime::cuda {

// Collects a plan's steps. Independent pointwise parts with the same source share a launch, which
// is what makes an update of hundreds of tensors a handful of launches.
class StepList {
 public:
  // The parts do not depend on each other, even if they write the same buffer.
  void add_parts(std::vector<KernelPart> parts);
  void add_call(LibraryCall call);
  // Sets the sources and the steps.
  Plan finish() &&;

 private:
  using Batch = std::vector<KernelPart>;

  size_t earliest_step(const KernelPart& part) const;
  size_t join_or_append(KernelPart part, size_t earliest);

  std::vector<std::variant<Batch, LibraryCall>> steps_;
  size_t after_last_call_ = 0;
  // One past the last step that wrote each buffer, and one past the last that read it.
  std::map<BufferId, size_t> written_;
  std::map<BufferId, size_t> read_;
};

}  // namespace torch_ort::runtime::cuda
