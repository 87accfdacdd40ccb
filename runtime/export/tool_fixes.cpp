#include "runtime/export/tool_fixes.h"

#include <algorithm>
#include <cmath>

#include "runtime/export/onnx_node.h"
#include "runtime/graph/ops.h"
#include "runtime/graph/rewrite.h"

namespace torch_ort::runtime::exporting {
namespace {

using namespace graph;

// Whether each element of a floating result comes from one element of each floating operand.
bool is_pointwise(const Node& node) {
  const OpKind kind = kind_of(node.op);
  const std::string_view op = op_type(node);
  return is_floating(node.type.dtype) &&
         (kind == OpKind::Elementwise || kind == OpKind::View || op == "Slice" || op == "Sum" ||
          op == "Concat" || op == "Pad" || op == "Clip" || op.starts_with("Gather"));
}

// By node: whether it reaches a node that `is_end` accepts, through pointwise ops alone.
template <typename Predicate>
std::vector<bool> find_feeding(const Graph& graph, Predicate is_end) {
  std::vector<bool> feeds(graph.size());
  for (ValueId id = graph.size(); id-- > 0;) {
    const Node& node = graph[id];
    if (!is_end(node) && !(feeds[id] && is_pointwise(node))) continue;
    for (const ValueId input : node.inputs) feeds[input] = is_floating(graph[input].type.dtype);
  }
  return feeds;
}

bool is_huge(const Node& constant) {
  return std::visit([](auto x) { return std::abs(static_cast<double>(x)) >= kMaskMagnitude; },
                    constant.literal());
}

Value sum_of(const Node& node, const Values& x) { return onnx_op("Sum", {x[0], x[1]}, node.type); }

bool is_softmax(const Node& node) { return node.op == Op::Softmax; }

// By node: whether it holds scores on their way to a Softmax, to which a mask has been applied.
std::vector<bool> find_masked(const Graph& graph, const std::function<bool(size_t)>& may_be_mask) {
  const std::vector<bool> feeds_softmax = find_feeding(graph, is_softmax);
  std::vector<bool> holds_mask(graph.size());
  for (size_t i = 0; i < graph.inputs.size(); ++i)
    holds_mask[graph.inputs[i]] = feeds_softmax[graph.inputs[i]] && may_be_mask(i);
  // An input that reaches a Softmax with no Add or Where on the way holds the scores themselves.
  std::vector<bool> is_masked(graph.size());
  for (ValueId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (!feeds_softmax[id]) continue;
    if (node.op == Op::Constant) holds_mask[id] = is_huge(node);
    if (!is_pointwise(node)) continue;
    const bool applies = node.op == Op::Add || node.op == Op::Sub || node.op == Op::Where;
    for (const ValueId input : node.inputs) {
      if (holds_mask[input]) holds_mask[id] = true;
      if (is_masked[input] || (applies && holds_mask[input])) is_masked[id] = true;
    }
  }
  return is_masked;
}

}  // namespace

Graph keep_masks_unquantized(const Graph& graph, const std::function<bool(size_t)>& may_be_mask) {
  const std::vector<bool> is_masked = find_masked(graph, may_be_mask);
  return rewrite(graph, [&](Builder& g, const Node& node, const Values& x) -> std::optional<Value> {
    if (node.op == Op::Add && is_masked[id_of(node, graph)]) return sum_of(node, x);
    if (!is_softmax(node) || !is_masked[node.inputs[0]]) return std::nullopt;
    return exp(g.add(Op::LogSoftmax, x, node.type, node.attributes));
  });
}

Graph keep_indices_unquantized(const Graph& graph) {
  const std::vector<bool> feeds_index = find_feeding(graph, [](const Node& node) {
    return node.op == Op::Cast &&
           (node.type.dtype == DType::Int64 || node.type.dtype == DType::Int32);
  });
  std::vector<bool> is_from_integers(graph.size());
  for (ValueId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    const auto is_so = [&](ValueId input) { return bool{is_from_integers[input]}; };
    is_from_integers[id] = !is_floating(node.type.dtype) || node.op == Op::Constant ||
                           (is_pointwise(node) && std::ranges::all_of(node.inputs, is_so));
  }
  return rewrite(graph, [&](Builder&, const Node& node, const Values& x) -> std::optional<Value> {
    const ValueId id = id_of(node, graph);
    if (!feeds_index[id] || !is_from_integers[id] || node.type.dtype != DType::Float32)
      return std::nullopt;
    if (node.op == Op::Add) return sum_of(node, x);
    if (node.op != Op::Mul) return std::nullopt;
    return cast(cast(x[0], DType::Float64) * cast(x[1], DType::Float64), DType::Float32);
  });
}

Graph add_norm_biases(const Graph& graph) {
  return rewrite(graph, [](Builder& g, const Node& node, const Values& x) -> std::optional<Value> {
    if (node.op != Op::LayerNormalization || x.size() != 2) return std::nullopt;
    return g.copy(node, {x[0], x[1], full(g, x[1].type(), 0)});
  });
}

}  // namespace torch_ort::runtime::exporting
