#include "runtime/ort/legalize.h"

#include <optional>

#include "runtime/graph/functions.h"
#include "runtime/graph/ops.h"
#include "runtime/graph/rewrite.h"
#include "runtime/graph/size_queries.h"
#include "runtime/ort/workarounds.h"

namespace torch_ort::runtime::ort {
namespace {

using namespace graph;

// These add one term at a time, and lose digits over a long row.
bool has_long_rows(const Node& node) {
  constexpr int64_t kLongRow = 1 << 15;
  const bool is_norm = node.op == Op::LayerNormalization;
  if (!is_norm && node.op != Op::Softmax && node.op != Op::LogSoftmax) return false;
  const auto rest = std::span(node.type.shape).subspan(node.attribute<int64_t>("axis"));
  const Dim row = is_norm ? product(rest) : rest.front();
  return has_value(row) && reaches(row, is_norm ? kLongRow : 8 * kLongRow);
}

// A bool tensor may be a view of any bytes, and ONNX Runtime's kernels take them to be 0 or 1.
Graph read_bools_as_bytes(const Graph& graph) {
  Builder g;
  Values inputs;
  for (const ValueId input : graph.inputs) {
    const auto& [dtype, shape] = graph[input].type;
    const bool is_bool = dtype == DType::Bool;
    const Value x = g.input({is_bool ? DType::UInt8 : dtype, shape});
    inputs.push_back(is_bool ? x != 0 : x);
  }
  const auto keep = [](Builder&, const Node&, const Values&) { return std::optional<Value>(); };
  for (const Value output : splice(g, graph, inputs, keep)) g.output(output);
  return std::move(g).finish();
}

// Turns each Guard into a Where, and adds the output that says which checks failed.
Graph add_status_output(const Graph& graph) {
  if (graph.checks.empty()) return graph;
  Builder g;
  Values flags(graph.checks.size(), full(g, {DType::Int32, {1}}, 0));
  const auto rewriter = [&](Builder&, const Node& node, const Values& x) -> std::optional<Value> {
    if (node.op != Op::Guard) return std::nullopt;
    flags[node.attribute<int64_t>("check")] = cast(any(flatten(~x[0]), {0}), DType::Int32);
    return where(x[0], x[1], x[2]);
  };
  Values inputs;
  for (const ValueId input : graph.inputs) inputs.push_back(g.input(graph[input].type));
  for (const Value output : splice(g, graph, inputs, rewriter)) g.output(output);
  g.output(concat(flags, 0));
  return std::move(g).finish();
}

// ONNX has no assertion, but a Gather that is out of range is an error.
std::optional<Value> fail_on_guards(Builder& g, const Node& node, const Values& x) {
  if (node.op != Op::Guard) return std::nullopt;
  const Value failed = cast(reshape(any(flatten(~x[0]), {0}), {}), DType::Int64);
  return where(x[0], x[1], x[2]) + gather(full(g, {node.type.dtype, {1}}, 0), failed, 0);
}

// An elementwise op on tensors that are all transposed alike runs on them as they are in memory.
std::optional<Value> sink_transposes(Builder& g, const Node& node, const Values& inputs) {
  if (kind_of(node.op) != OpKind::Elementwise || node.type.shape.empty()) return std::nullopt;
  Ints order;
  Values operands;
  for (const Value x : inputs) {
    operands.push_back(x.node().op == Op::Transpose ? x.input(0) : x);
    if (x.rank() == 0) continue;
    if (x.node().op != Op::Transpose) return std::nullopt;
    if (order.empty()) order = x.node().attribute<Ints>("perm");
    if (order != x.node().attribute<Ints>("perm")) return std::nullopt;
  }
  Node sunk = node;
  sunk.type.shape = permuted(node.type.shape, inverse_permutation(order));
  return transpose(g.copy(sunk, operands), order);
}

}  // namespace

// Gelu has no float64 kernel, and an epsilon attribute has only the digits of a float32.
bool runs_natively(const Node& node) {
  return kind_of(node.op) == OpKind::Composite && node.type.dtype != DType::Float64 &&
         !has_long_rows(node);
}

Graph legalize(const Graph& graph) {
  const Graph plain = read_bools_as_bytes(inline_bodies(graph, runs_natively));
  const Graph simple = merge_duplicates(add_status_output(plain));
  return fit_kernels(rewrite(simple, sink_transposes));
}

Graph legalize_for_export(const Graph& graph) {
  return fit_kernels(rewrite(inline_bodies(graph, runs_natively), fail_on_guards));
}

}  // namespace torch_ort::runtime::ort
