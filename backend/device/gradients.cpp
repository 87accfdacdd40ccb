#include "backend/device/gradients.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>
#include <utility>

#include "backend/device/device.h"
#include "backend/lazy/capture.h"

namespace torch_ort::backend {
namespace {

struct Leaf {
  at::Tensor tensor;
  bool had_gradient;
};

bool is_plain_ort(const at::Tensor& x) {
  return x.defined() && x.is_privateuseone() && !at::isTensorSubclassLike(x);
}

// A gradient that an earlier error left without a value would spoil all that is added to it.
std::vector<Leaf> find_leaves() {
  std::vector<Leaf> leaves;
  for (torch::autograd::Node* node : *torch::autograd::get_current_graph_task_nodes_in_graph()) {
    const auto* accumulator = dynamic_cast<torch::autograd::AccumulateGrad*>(node);
    if (accumulator == nullptr || !accumulator->variable.is_privateuseone()) continue;
    const at::Tensor& leaf = accumulator->variable;
    if (is_lost(leaf.grad())) leaf.mutable_grad().reset();
    leaves.push_back({leaf, leaf.grad().defined()});
  }
  return leaves;
}

void end_backward(const std::vector<Leaf>& leaves) try {
  verify_checks("backward() ended");
  if (!Verdict::any_has_failed()) return;
  // The loss may come from a failure that a read has already raised.
  for (const Leaf& leaf : leaves) {
    const at::Tensor& gradient = leaf.tensor.grad();
    if (!is_plain_ort(gradient)) continue;
    tape_of(gradient).materialize(lazy_storage(gradient), Access::Read, "backward() ended");
  }
} catch (const c10::Error&) {
  for (const auto& [leaf, had_gradient] : leaves) {
    if (!had_gradient || is_lost(leaf.grad())) leaf.mutable_grad().reset();
  }
  throw;
}

}  // namespace

bool is_lost(const at::Tensor& tensor) {
  return Verdict::any_has_failed() && is_plain_ort(tensor) &&
         tape_of(tensor).is_lost(lazy_storage(tensor));
}

void watch_backward() {
  thread_local int watched = -1;
  const int task = torch::autograd::get_current_graph_task_id();
  if (task == -1 || std::exchange(watched, task) == task) return;
  const Capture* capture = Capture::of_this_thread();
  if (capture != nullptr && !capture->runs_ops()) return;
  std::vector<Leaf> leaves = find_leaves();
  if (std::ranges::any_of(leaves, &Leaf::had_gradient)) {
    verify_checks("backward() was to add to gradients");
  }
  torch::autograd::Engine::get_default_engine().queue_callback(
      [leaves = std::move(leaves)] { end_backward(leaves); });
}

}  // namespace torch_ort::backend
