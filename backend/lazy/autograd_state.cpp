#include "backend/lazy/autograd_state.h"

#include <torch/csrc/autograd/function.h>

#include "backend/lazy/arguments.h"

namespace torch_ort::backend {

bool is_differentiated(const OpCall& call) {
  if (!at::GradMode::is_enabled()) return false;
  bool found = false;
  for (const c10::IValue& argument : call.arguments) {
    for_each_tensor(argument, [&](const at::Tensor& x) { found = found || x.requires_grad(); });
  }
  return found;
}

bool is_differentiating() {
  return torch::autograd::get_current_graph_task_id() != -1 && !at::GradMode::is_enabled();
}

bool is_in_built_in_derivative() {
  const auto node = torch::autograd::get_current_node();
  return dynamic_cast<torch::autograd::TraceableFunction*>(node.get()) != nullptr;
}

void keep_backward_on_this_thread() {
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

}  // namespace torch_ort::backend
