#include "runtime/graph/attention.h"

#include "runtime/graph/functions.h"
#include "runtime/graph/ops.h"

namespace torch_ort::graph {
namespace {

Value add_node(Op op, const AttentionOperands& operands, const Values& more, TensorType type) {
  const auto& [query, key, value, mask, causal, scale, dropout] = operands;
  Values inputs{query, key, value};
  Attributes attributes{{"is_causal", int64_t{causal}}, {"is_masked", int64_t{mask.has_value()}}};
  if (mask) inputs.push_back(*mask);
  if (scale) attributes.emplace_back("scale", *scale);
  if (dropout) {
    attributes.emplace_back("dropout", dropout->chance);
    inputs.insert(inputs.end(), {dropout->seed, dropout->offset});
  }
  inputs.insert(inputs.end(), more.begin(), more.end());
  return query.builder().add(op, inputs, std::move(type), std::move(attributes));
}

// The gradient of keys or values, from that of their repeated heads.
Value sum_shared_heads(Value grad, Value like) {
  if (grad.size(1) == like.size(1)) return grad;
  const Shape grouped{like.size(0), like.size(1), grad.size(1) / like.size(1), like.size(2),
                      like.size(3)};
  return cast(reshape(sum(reshape(widen(grad), grouped), {2}), like.shape()), like.dtype());
}

Value scale_of(const AttentionOperands& operands) {
  Builder& g = operands.query.builder();
  const DType dtype = compute_type(operands.query.dtype());
  if (operands.scale) return g.constant(dtype, *operands.scale);
  return 1 / sqrt(cast(g.size(operands.query.size(-1)), dtype));
}

Value scores_of(const AttentionOperands& operands) {
  const Value keys = repeat_heads(widen(operands.key), operands.query.size(1));
  return scores_of(operands, matmul(widen(operands.query), swap_axes(keys, 2, 3)));
}

Value drop(Value weights, const AttentionOperands& operands) {
  if (!operands.dropout) return weights;
  const auto& [chance, seed, offset] = *operands.dropout;
  const Value drawn =
      weights.builder().add(Op::Philox, {seed, offset}, {DType::Float32, weights.shape()});
  return weights * cast(drawn >= chance, weights.dtype()) * (1 / (1 - chance));
}

Values forward_body(const AttentionOperands& operands) {
  const Value query = operands.query;
  const Value scores = scores_of(operands);
  const Value output = matmul(drop(masked_softmax(scores, 3), operands),
                              repeat_heads(widen(operands.value), query.size(1)));
  const Value peak = reduce(Op::ReduceMax, scores, {3});
  const Value total = where(peak == -kInfinity, 0, peak + log(sum(exp(scores - peak), {3})));
  Values results{cast(output, query.dtype()),
                 reshape(total, {query.size(0), query.size(1), query.size(2)})};
  if (const auto& dropout = operands.dropout) {
    results.insert(results.end(), {dropout->seed, dropout->offset});
  }
  return results;
}

// The weights come from a softmax and not from the logsumexp, in which a mask of -3e38 would have
// swallowed the count of its keys. Like PyTorch's fused kernels, it multiplies in the operands'
// precision; only the logits need more.
Values backward_body(const AttentionOperands& operands, Value grad) {
  const Dim& heads = operands.query.size(1);
  const Value weights = masked_softmax(scores_of(operands), 3);
  const Value grad_weights =
      drop(widen(matmul(grad, swap_axes(repeat_heads(operands.value, heads), 2, 3))), operands);
  const Value grad_scores =
      cast(weights * (grad_weights - sum(grad_weights * weights, {3})) * scale_of(operands),
           grad.dtype());
  const Value kept = cast(drop(weights, operands), grad.dtype());
  return {matmul(grad_scores, repeat_heads(operands.key, heads)),
          sum_shared_heads(matmul(swap_axes(grad_scores, 2, 3), operands.query), operands.key),
          sum_shared_heads(matmul(swap_axes(kept, 2, 3), grad), operands.value)};
}

}  // namespace

AttentionOperands operands_of(const Node& node, const Values& inputs) {
  AttentionOperands operands{inputs[0], inputs[1], inputs[2]};
  size_t next = 3;
  if (node.attribute<int64_t>("is_masked") != 0) operands.mask = inputs[next++];
  operands.causal = node.attribute<int64_t>("is_causal") != 0;
  if (node.find("scale") != nullptr) operands.scale = node.attribute<double>("scale");
  if (node.find("dropout") != nullptr) {
    operands.dropout = {node.attribute<double>("dropout"), inputs[next], inputs[next + 1]};
  }
  return operands;
}

Value repeat_heads(Value x, const Dim& heads) {
  if (x.size(1) == heads) return x;
  const Shape grouped{x.size(0), x.size(1), heads / x.size(1), x.size(2), x.size(3)};
  return reshape(expand(unsqueeze(x, 2), grouped), {x.size(0), heads, x.size(2), x.size(3)});
}

Value scores_of(const AttentionOperands& operands, Value products) {
  Value scores = products * scale_of(operands);
  if (operands.mask) scores = scores + cast(*operands.mask, scores.dtype());
  if (!operands.causal) return scores;
  Builder& g = scores.builder();
  const Value visible = coordinates(g, scores.shape(), 3) <= coordinates(g, scores.shape(), 2);
  return where(visible, scores, -kInfinity);
}

Values attention(const AttentionOperands& operands) {
  const Value query = operands.query;
  const Value output = add_node(Op::Attention, operands, {}, query.type());
  const Shape rows{query.size(0), query.size(1), query.size(2)};
  Values results{output, extra(output, 1, {compute_type(query.dtype()), rows})};
  if (operands.dropout) {
    const TensorType word{DType::Int64, {}};
    results.insert(results.end(), {extra(output, 2, word), extra(output, 3, word)});
  }
  return results;
}

Values attention_gradients(const AttentionOperands& operands, Value grad, Value output,
                           Value logsumexp) {
  const Value first =
      add_node(Op::AttentionGrad, operands, {grad, output, logsumexp}, operands.query.type());
  return {first, extra(first, 1, operands.key.type()), extra(first, 2, operands.value.type())};
}

Values attention_body(const Node& node, const Values& inputs) {
  const AttentionOperands operands = operands_of(node, inputs);
  if (node.op == Op::Attention) return forward_body(operands);
  return backward_body(operands, inputs.end()[-3]);
}

}  // namespace torch_ort::graph
