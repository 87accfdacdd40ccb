#include "runtime/graph/kernel_call.h"

#include <algorithm>
#include <utility>

#include "runtime/graph/ops.h"
#include "runtime/graph/rewrite.h"

namespace torch_ort::graph {
namespace {

// add_aten_call() lays the arguments and the results' sizes out on a node. This is that node, which
// nothing uses.
Value draft_of(Builder& g, const AtenCall& call, const std::vector<Argument>& arguments,
               TensorTypes results) {
  results.insert(results.begin(), {DType::Bool, {}});  // since the first may have no elements
  return add_aten_call(g, call, arguments, results).front();
}

Value from_memory(Value flat, const Shape& shape, const TensorForm& form) {
  Ints order = form.order;
  if (form.is_complex) order.push_back(std::ssize(order));
  return transpose(reshape(flat, permuted(shape, order)), inverse_permutation(order));
}

}  // namespace

void KernelError::leave(std::exception_ptr exception) {
  const std::lock_guard lock(mutex_);
  by_thread_.erase(std::this_thread::get_id());
  if (exception) by_thread_.emplace(std::this_thread::get_id(), std::move(exception));
}

std::exception_ptr KernelError::take() {
  const std::lock_guard lock(mutex_);
  const auto entry = by_thread_.extract(std::this_thread::get_id());
  return entry ? entry.mapped() : nullptr;
}

Values add_kernel_call(Builder& g, KernelCall call, const std::vector<Argument>& arguments,
                       const TensorTypes& results, bool can_fail) {
  if (can_fail) {
    call.error = std::make_shared<KernelError>();
    g.add_check({.error = call.error});
  }
  Node node = draft_of(g, call, arguments, results).node();
  call.slots = node.call->slots;
  for (const TensorType& type : results) call.result_dtypes.push_back(type.dtype);
  const auto shared = std::make_shared<const KernelCall>(std::move(call));
  node.call = shared;
  Values inputs;
  for (const ValueId input : node.inputs) inputs.emplace_back(g, input);

  Values flat;
  Values values;
  for (const TensorType& type : results) {
    if (numel(type) == 0) {
      values.push_back(full(g, type, 0));
      continue;
    }
    node.type = {type.dtype, {numel(type)}};
    flat.push_back(flat.empty()
                       ? g.copy(node, inputs)
                       : g.add(Op::Extra, {flat[0]}, node.type, {{"index", std::ssize(flat)}}));
    values.push_back(from_memory(flat.back(), type.shape, shared->results[values.size()]));
  }
  return values;
}

bool has_kernel_checks(const Graph& graph) {
  return std::ranges::any_of(graph.checks,
                             [](const Check& check) { return check.error != nullptr; });
}

Graph without_kernel_calls(const Graph& graph) {
  if (std::ranges::none_of(graph.nodes, kernel_call_of)) return graph;
  Builder g;
  Values inputs;
  for (const ValueId input : graph.inputs) inputs.push_back(g.input(graph[input].type));
  Values operands;
  const auto cut_out = [&](Builder&, const Node& node, const Values& x) -> std::optional<Value> {
    const Node& maker = node.op == Op::Extra ? graph[node.inputs[0]] : node;
    if (kernel_call_of(maker) == nullptr) return std::nullopt;
    if (node.op == Op::Aten) operands.insert(operands.end(), x.begin(), x.end());
    return g.input(node.type);
  };
  for (const Value output : splice(g, graph, inputs, cut_out)) g.output(output);
  for (const Value operand : operands) g.output(operand);
  return std::move(g).finish();
}

}  // namespace torch_ort::graph
