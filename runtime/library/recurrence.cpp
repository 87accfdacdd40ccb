// LSTM and GRU layers, and their gradients.

#include "runtime/library/recurrence.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/cudnn_is_acceptable.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/matmul.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tanh.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>

#include "runtime/library/family.h"

namespace torch_ort::runtime::library {
namespace {

using at::Tensor;
using graph::Op;

struct TensorOps {
  static int64_t length(const Tensor& x) { return x.size(0); }
  static Tensor steps(const Tensor& x, int64_t first, int64_t count) {
    return x.narrow(0, first, count);
  }
  static Tensor at(const Tensor& x, int64_t step) { return x.select(0, step); }
  static Tensor append(const Tensor& a, const Tensor& b) { return at::cat({a, b}); }
  static Tensor join(at::TensorList parts) { return at::cat(parts, -1); }
  static Tensor zeros_like(const Tensor& x) { return at::zeros_like(x); }
  static Tensor sigmoid(const Tensor& x) { return x.sigmoid(); }
  static Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
    return at::linear(x, weight, bias);
  }
  static Tensor summed(const Tensor& x) { return x.sum(at::IntArrayRef{0, 1}); }
  static Tensor summed_outer(const Tensor& a, const Tensor& b) {
    return a.reshape({-1, a.size(2)}).t().mm(b.reshape({-1, b.size(2)}));
  }
  static Tensor stack(at::TensorList steps) { return at::stack(steps); }
  static Tensors split(const Tensor& x, int64_t count) { return x.chunk(count, -1); }
};

// The backward pass has two products for each weight, and a third if it is not given the gates,
// which only the CPU executor's own loop is.
graph::Dim flops(const graph::Graph& graph, const graph::Node& node) {
  const graph::Shape& input = graph[node.inputs[0]].type.shape;
  const graph::Dim weights = numel(graph[node.inputs[2]].type) + numel(graph[node.inputs[3]].type);
  return input[0] * input[1] * weights *
         (node.op == Op::Recurrence ? 2 : (has_gates(node) ? 4 : 6));
}

Tensors run(Call& call) {
  const RecurrentLayer layer = RecurrentLayer::of(call.node, call.operands);
  // cuDNN takes the lengths of packed sequences on the host, and needs a copy of the weights.
  constexpr int64_t kFewestCudnnSteps = 16;
  const bool by_cudnn = call.node.find("cudnn") != nullptr && !layer.active &&
                        layer.input.size(0) >= kFewestCudnnSteps &&
                        at::cudnn_is_acceptable(layer.input);
  if (call.node.op == Op::RecurrenceGrad) {
    const Tensor& grad = call.operands.back();
    return by_cudnn ? cudnn_gradients(layer, grad)
                    : recurrent_gradients(layer, call.operands.end()[-2], grad);
  }
  const Tensor states = by_cudnn ? cudnn_states(layer) : recurrent_states(layer);
  return has_gates(call.node) ? Tensors{states, recurrent_gates(layer, states)} : Tensors{states};
}

}  // namespace

Tensor recurrent_states(const RecurrentLayer& layer) {
  return graph::Recurrent<Tensor, TensorOps>(layer).states();
}

Tensor recurrent_gates(const RecurrentLayer& layer, const Tensor& states) {
  return graph::Recurrent<Tensor, TensorOps>(layer).gates_of(states);
}

Tensors recurrent_gradients(const RecurrentLayer& layer, const Tensor& states, const Tensor& grad) {
  return graph::Recurrent<Tensor, TensorOps>(layer).gradients(states, grad);
}

Family recurrences(Hardware hardware) {
  const auto entry = [&](Op op) {
    return Entry{{op, Layout::RowMajor, /*allocates_result=*/true, flops,
                  marking("cudnn", hardware.recurs_by_cudnn)},
                 run};
  };
  return {entry(Op::Recurrence), entry(Op::RecurrenceGrad)};
}

}  // namespace torch_ort::runtime::library
