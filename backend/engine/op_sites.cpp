#include "backend/engine/op_sites.h"

#include <ATen/SequenceNumber.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <deque>

#include "runtime/aten/memory.h"

namespace torch_ort::backend {
namespace {

constexpr size_t kRememberedOps = 1 << 16;
// A view makes a node in autograd's graph, but records no op. It gets the line of the next op, if
// that follows within this many nodes.
constexpr uint64_t kMostViews = 16;

// Autograd numbers the nodes that a thread makes, and makes an op's node before it calls the op.
struct ForwardOp {
  uint64_t next_node;
  std::string line;
};

thread_local std::deque<ForwardOp> forward_ops;

void remember_forward_line(const std::string& line) {
  const uint64_t next_node = at::sequence_number::peek();
  if (!forward_ops.empty() && forward_ops.back().next_node >= next_node) return;
  if (forward_ops.size() == kRememberedOps) forward_ops.pop_front();
  forward_ops.push_back({next_node, line});
}

const std::string* forward_line_of(const torch::autograd::Node& node) {
  if (node.thread_id() != at::RecordFunction::currentThreadId()) return nullptr;
  const uint64_t number = node.sequence_nr();
  const auto op = std::ranges::upper_bound(forward_ops, number, {}, &ForwardOp::next_node);
  return op != forward_ops.end() && op->next_node - number <= kMostViews ? &op->line : nullptr;
}

}  // namespace

std::string find_user_line() {
  // torch_ort/_diagnostics/explain.py implements it, so a C++ program has no kernel for it.
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("torch_ort::user_line", "");
  if (!op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd)) return "";
  const at::DisableRecordFunctionGuard unseen;
  const runtime::PlainDispatch plain;
  torch::jit::Stack stack;
  op.callBoxed(stack);
  return stack.front().toStringRef();
}

bool is_in_backward() { return torch::autograd::get_current_node().get() != nullptr; }

OpSite site_of_call(std::string user_line) {
  const auto node = torch::autograd::get_current_node();
  // With gradients on, a backward pass may be running checkpointed code, which has its own lines.
  const bool is_derivative = node.get() != nullptr && !at::GradMode::is_enabled();
  if (!is_derivative) {
    remember_forward_line(user_line);
  } else if (const std::string* line = forward_line_of(*node)) {
    user_line = *line;
  }
  return {std::move(user_line), node.get() != nullptr};
}

}  // namespace torch_ort::backend
