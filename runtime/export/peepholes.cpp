#include "runtime/export/peepholes.h"

#include "runtime/export/onnx_node.h"
#include "runtime/graph/ops.h"
#include "runtime/graph/rewrite.h"
#include "runtime/graph/simplify.h"

namespace torch_ort::runtime::exporting {
namespace {

using namespace graph;

// Whether each axis of `shape` that is not 1 is evidently that of one of the operands.
bool broadcast_to(const Values& operands, const Shape& shape) {
  for (int64_t axis = -std::ssize(shape); axis < 0; ++axis) {
    const auto has_it = [&](Value x) {
      return x.rank() >= -axis && x.size(axis) == shape.end()[axis];
    };
    if (std::ranges::none_of(operands, has_it)) return false;
  }
  return true;
}

// The operand of `x`, if that is a node of this op.
std::optional<Value> operand_of(std::optional<Value> x, std::string_view op, size_t index = 0) {
  if (!x || op_type(x->node()) != op) return std::nullopt;
  return x->input(index);
}

// The epsilon, if `factor` is 1 / sqrt(mean(x * x, -1) + epsilon).
std::optional<double> epsilon_of_rms(Value factor, Value x) {
  const auto one = operand_of(factor, "Div");
  const auto padded = operand_of(operand_of(factor, "Div", 1), "Sqrt");
  const auto mean = operand_of(padded, "Add");
  const auto squares = operand_of(mean, "ReduceMean");
  if (!one || !padded || !mean || !squares || !is_constant(*one, 1)) return std::nullopt;
  const bool is_square = squares->node().op == Op::Mul && squares->input(0).id() == x.id() &&
                         squares->input(1).id() == x.id();
  const bool is_of_rows = mean->rank() == x.rank() && mean->input(1).node().sizes[0] == Shape{-1};
  return is_square && is_of_rows ? literal_of(padded->input(1)) : std::nullopt;
}

std::optional<Value> rms_norm(const Node& node, Value scaled, Value weight) {
  if (scaled.node().op != Op::Mul || scaled.type() != node.type || scaled.rank() == 0 ||
      weight.shape() != Shape{scaled.size(-1)}) {
    return std::nullopt;
  }
  for (const size_t side : {0, 1}) {
    const Value x = scaled.input(side);
    if (const auto epsilon = epsilon_of_rms(scaled.input(1 - side), x))
      return onnx_op("RMSNormalization", {x, weight}, node.type, {{"epsilon", *epsilon}});
  }
  return std::nullopt;
}

// Whether ONNX Runtime pools it in blocks of channels. Its other AveragePool is slow.
bool is_blocked(Value x) {
  constexpr int64_t kBlock = 16;
  return x.dtype() == DType::Float32 && x.rank() == 4 && x.size(1).is_number() &&
         x.size(1).number() % kBlock == 0;
}

bool is_rectified(Value x) {
  const Node& node = x.node();
  if (node.op == Op::Concat) {
    return std::ranges::all_of(node.inputs,
                               [&](ValueId id) { return is_rectified({x.builder(), id}); });
  }
  return node.op == Op::Relu || (op_type(node) == "Clip" && literal_of(x.input(1)) >= 0.0);
}

}  // namespace

Graph drop_idle_nodes(const Graph& graph) {
  return rewrite(graph, [](Builder& g, const Node& node, Values x) -> std::optional<Value> {
    if (kind_of(node.op) != OpKind::Elementwise || x.size() < 2 || node.op == Op::Guard)
      return std::nullopt;
    for (size_t i = 0; i < x.size(); ++i) {
      if (x[i].node().op != Op::Expand) continue;
      Values narrower = x;
      narrower[i] = x[i].input(0);
      if (broadcast_to(narrower, node.type.shape)) x = std::move(narrower);
    }
    if (node.op == Op::Add && !is_floating(node.type.dtype)) {
      if (is_constant(x[0], 0)) return x[1];
      if (is_constant(x[1], 0)) return x[0];
    }
    return g.copy(node, x);
  });
}

Graph keep_nan_in_rectified_pools(const Graph& graph) {
  return rewrite(graph, [](Builder&, const Node& node, const Values& x) -> std::optional<Value> {
    if (node.op != Op::MaxPool || !is_blocked(x[0]) || !is_rectified(x[0]) ||
        std::ranges::max(node.attribute<Ints>("dilations")) > 1) {
      return std::nullopt;
    }
    Attributes window = node.attributes;
    std::erase_if(window, [](const auto& entry) { return entry.first == "dilations"; });
    const Value means = onnx_op("AveragePool", {x[0]}, node.type, window);
    return onnx_op("MaxPool", {x[0]}, node.type, window) +
           onnx_op("HardSigmoid", {means}, node.type, {{"alpha", -1.0}, {"beta", -1.0}});
  });
}

Graph fuse_rms_norms(const Graph& graph) {
  return rewrite(graph, [](Builder&, const Node& node, const Values& x) -> std::optional<Value> {
    if (node.op != Op::Mul || node.type.dtype != DType::Float32) return std::nullopt;
    const auto fused = rms_norm(node, x[0], x[1]);
    return fused ? fused : rms_norm(node, x[1], x[0]);
  });
}

Graph respell_rms_norms(const Graph& graph) {
  const auto divide = [](Builder&, const Node& node, const Values& x) -> std::optional<Value> {
    if (node.op != Op::Mul || node.type.dtype != DType::Float32) return std::nullopt;
    for (const size_t side : {0, 1}) {
      if (epsilon_of_rms(x[1 - side], x[side])) return x[side] / x[1 - side].input(1);
    }
    return std::nullopt;
  };
  const auto square = [](Builder& g, const Node& node, Values x) -> std::optional<Value> {
    if (op_type(node) != "ReduceMean" || x[0].node().op != Op::Mul ||
        x[0].input(0).id() != x[0].input(1).id()) {
      return std::nullopt;
    }
    x[0] = onnx_op("Pow", {x[0].input(0), g.constant(x[0].dtype(), 2)}, x[0].type());
    return g.copy(node, x);
  };
  return rewrite(rewrite(graph, divide), square);
}

Graph clip_at_zero(const Graph& graph) {
  return rewrite(graph, [](Builder& g, const Node& node, const Values& x) -> std::optional<Value> {
    const bool is_max = node.op == Op::Max;
    if ((!is_max && node.op != Op::Min) || !is_floating(node.type.dtype) || literal_of(x[1]) != 0.0)
      return std::nullopt;
    // A bound that is left out would be the largest finite number.
    const Value open = g.constant(node.type.dtype, is_max ? kInfinity : -kInfinity);
    return onnx_op("Clip", {x[0], is_max ? x[1] : open, is_max ? open : x[1]}, node.type);
  });
}

}  // namespace torch_ort::runtime::exporting
