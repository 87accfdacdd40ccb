#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <span>
#include <vector>

#include "runtime/plan/plan.h"

namespace torch_ort::runtime::run {

// One pass over a plan's steps.
struct Pass {
  c10::Device memory;
  std::span<const int64_t> sizes;  // the values of the plan's sizes
  std::vector<int64_t> addresses;  // of each buffer, apart from those that are allocated on the way
  std::span<const int64_t> scalars;  // on the host; only a call that draws looks at them
  const Turnover* turnover = nullptr;
  StepObserver* observer = nullptr;
  bool is_capturing = false;
  // How far it has come. The parts are of the next step, where a machine runs them one by one.
  size_t finished_steps = 0;
  size_t finished_parts = 0;
};

// Says of each output how far a pass that failed had come with it.
void report_progress(const plan::Plan& plan, const Pass& pass, std::span<Progress> progress);

// Makes a pass's calls of ATen, allocates and frees the buffers that live for only a part of it,
// and tells its observer of each step.
class Stepper {
 public:
  Stepper(const plan::Plan& plan, Pass& pass) : plan_(plan), memory_(plan.memory), pass_(pass) {}

  void begin(size_t step);
  void call(const plan::LibraryCall& call);
  void end(size_t step);

 private:
  void allocate_outputs(size_t step);
  bool is_placed(const plan::TensorView& view) const;
  bool is_scalar(const plan::TensorView& view) const;
  at::Tensor scalar_on_host(const plan::TensorView& view) const;
  void keep(const at::Tensor& result, const plan::TensorView& view);
  at::Tensor tensor(const plan::TensorView& view) const;

  const plan::Plan& plan_;
  const plan::Memory& memory_;
  Pass& pass_;
  std::map<plan::BufferId, at::Tensor> allocated_;
  // For the observer: the counter of copied bytes when the step began, and the bytes of the results
  // that were copied to their places.
  int64_t copied_before_ = 0;
  int64_t copied_results_ = 0;
};

}  // namespace torch_ort::runtime::run
