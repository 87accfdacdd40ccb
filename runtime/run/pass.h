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
  bool is_capturing = false;
  // How far it has come. The parts are of the next step, where a machine runs them one by one.
  size_t finished_steps = 0;
  size_t finished_parts = 0;
};

// Says of each output how far a pass that failed had come with it.
void report_progress(const plan::Plan& plan, const Pass& pass, std::span<Progress> progress);

// Makes a pass's calls of ATen, and looks after the buffers that come and go on the way.
class Stepper {
 public:
  Stepper(const plan::Memory& memory, Pass& pass) : memory_(memory), pass_(pass) {}

  void begin(size_t step);
  void call(const plan::LibraryCall& call);
  void end(size_t step);

 private:
  bool is_placed(const plan::TensorView& view) const;
  bool is_scalar(const plan::TensorView& view) const;
  at::Tensor scalar_on_host(const plan::TensorView& view) const;
  void keep(const at::Tensor& result, const plan::TensorView& view);
  at::Tensor tensor(const plan::TensorView& view) const;

  const plan::Memory& memory_;
  Pass& pass_;
  std::map<plan::BufferId, at::Tensor> allocated_;
};

}  // namespace torch_ort::runtime::run
