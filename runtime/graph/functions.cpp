#include "runtime/graph/functions.h"

#include <algorithm>
#include <numbers>

#include "runtime/graph/ops.h"
#include "runtime/graph/rewrite.h"
#include "runtime/graph/strided.h"

namespace torch_ort::graph {
namespace {

Value softmax_body(const Node& node, Value x) {
  const Ints axes{node.attribute<int64_t>("axis")};
  const Value shifted = x - reduce(Op::ReduceMax, x, axes);
  const Value powers = exp(shifted);
  const Value total = sum(powers, axes);
  return node.op == Op::Softmax ? powers / total : shifted - log(total);
}

Value layer_norm_body(const Node& node, const Values& inputs) {
  const Value x = inputs[0];
  const auto [mean, variance] = moments(x, axis_range(node.attribute<int64_t>("axis"), x.rank()));
  const Value rstd = 1 / sqrt(variance + node.attribute<double>("epsilon"));
  const Value scaled = (x - mean) * rstd * inputs[1];
  return inputs.size() > 2 ? scaled + inputs[2] : scaled;
}

Value batch_norm_body(const Node& node, const Values& inputs) {
  const auto channels = [&](size_t index) {
    return along_axis(inputs[index], 1, inputs[0].rank());
  };
  const Value scale = channels(1) / sqrt(channels(4) + node.attribute<double>("epsilon"));
  return (inputs[0] - channels(3)) * scale + channels(2);
}

Value gelu_body(const Node& node, Value x) {
  using std::numbers::inv_sqrtpi;
  using std::numbers::sqrt2;
  if (node.attribute<std::string>("approximate") == "none") {
    return 0.5 * x * (1 + erf(x * (1 / sqrt2)));
  }
  return 0.5 * x * (1 + tanh(sqrt2 * inv_sqrtpi * (x + 0.044715 * x * x * x)));
}

Value attention_body(const Node& node, const Values& inputs) {
  AttentionOperands operands{inputs[0], inputs[1], inputs[2]};
  if (inputs.size() > 3) operands.mask = inputs[3];
  operands.causal = node.attribute<int64_t>("is_causal") != 0;
  if (node.find("scale") != nullptr) operands.scale = node.attribute<double>("scale");
  const Value weights = masked_softmax(attention_scores(operands), 3);
  const Value values = repeat_heads(widen(operands.value), operands.query.size(1));
  return cast(matmul(weights, values), node.type.dtype);
}

Value strided_write_body(const Node& node, Value memory, Value update) {
  Builder& g = memory.builder();
  const Value positions = strided_positions(g, update.shape(), node.sizes[0], node.sizes[1][0]);
  const Value flat = flatten(memory);
  const Values operands{flat, reshape(positions, {update.numel(), 1}), flatten(update)};
  return reshape(g.add(Op::ScatterND, operands, flat.type()), node.type.shape);
}

Value body(const Node& node, const Values& inputs) {
  switch (node.op) {
    case Op::Softmax:
    case Op::LogSoftmax: return softmax_body(node, inputs[0]);
    case Op::LayerNormalization: return layer_norm_body(node, inputs);
    case Op::BatchNormalization: return batch_norm_body(node, inputs);
    case Op::Gelu: return gelu_body(node, inputs[0]);
    case Op::Attention: return attention_body(node, inputs);
    case Op::StridedWrite: return strided_write_body(node, inputs[0], inputs[1]);
    default: internal_error("an op has no body");
  }
}

}  // namespace

Graph inline_bodies(const Graph& graph, const std::function<bool(const Node&)>& keep) {
  const auto inlined = [&](const Node& node) {
    const OpKind kind = kind_of(node.op);
    return (kind == OpKind::Composite || kind == OpKind::Function) && !keep(node);
  };
  const auto rewriter = [&](Builder&, const Node& node, const Values& inputs) {
    return inlined(node) ? std::optional(body(node, inputs)) : std::nullopt;
  };
  Graph result = graph;
  while (std::any_of(result.nodes.begin(), result.nodes.end(), inlined)) {
    result = rewrite(result, rewriter);
  }
  return result;
}

Moments moments(Value x, const Ints& axes) {
  const Value average = mean(x, axes);
  const Value deviation = x - average;
  return {average, mean(deviation * deviation, axes)};
}

Value masked_softmax(Value x, int64_t axis) {
  const Value weights = x.builder().add(Op::Softmax, {x}, x.type(), {{"axis", axis}});
  return where(reduce(Op::ReduceMax, x, {axis}) == -kInfinity, 0, weights);
}

Value attention(const AttentionOperands& operands) {
  Values inputs{operands.query, operands.key, operands.value};
  if (operands.mask) inputs.push_back(*operands.mask);
  Attributes attributes{{"is_causal", int64_t{operands.causal}}};
  if (operands.scale) attributes.emplace_back("scale", *operands.scale);
  TensorType type = operands.query.type();
  type.shape.back() = operands.value.size(-1);
  return operands.query.builder().add(Op::Attention, inputs, type, attributes);
}

Value attention_scale(const AttentionOperands& operands) {
  Builder& g = operands.query.builder();
  const DType dtype = compute_type(operands.query.dtype());
  if (operands.scale) return g.constant(dtype, *operands.scale);
  return 1 / sqrt(cast(g.size(operands.query.size(-1)), dtype));
}

Value attention_scores(const AttentionOperands& operands) {
  const Value keys = repeat_heads(widen(operands.key), operands.query.size(1));
  Value scores = matmul(widen(operands.query), swap_axes(keys, 2, 3)) * attention_scale(operands);
  if (operands.mask) scores = scores + cast(*operands.mask, scores.dtype());
  if (!operands.causal) return scores;
  Builder& g = scores.builder();
  const Value visible = coordinates(g, scores.shape(), 3) <= coordinates(g, scores.shape(), 2);
  return where(visible, scores, -kInfinity);
}

Value repeat_heads(Value x, const Dim& heads) {
  if (x.size(1) == heads) return x;
  const Shape grouped{x.size(0), x.size(1), heads / x.size(1), x.size(2), x.size(3)};
  return reshape(expand(unsqueeze(x, 2), grouped), {x.size(0), heads, x.size(2), x.size(3)});
}

}  // namespace torch_ort::graph
