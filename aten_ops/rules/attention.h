#pragma once

#include "aten_ops/rule.h"
#include "runtime/graph/functions.h"

namespace torch_ort::aten_ops {

// The logsumexp vanishes from the graph unless backward needs it.
inline Values attention_with_logsumexp(const AttentionOperands& operands) {
  const Value scores = attention_scores(operands);
  const Value peak = reduce(Op::ReduceMax, scores, {3});
  const Value total = where(peak == -kInfinity, 0, peak + log(sum(exp(scores - peak), {3})));
  return {attention(operands), reshape(total, {scores.size(0), scores.size(1), scores.size(2)})};
}

// The gradient of keys or values, from that of their repeated heads.
inline Value sum_shared_heads(Value grad, Value like) {
  if (grad.size(1) == like.size(1)) return grad;
  const Shape grouped{like.size(0), like.size(1), grad.size(1) / like.size(1), like.size(2),
                      like.size(3)};
  return reshape(sum(reshape(grad, grouped), {2}), like.shape());
}

// The weights come from a softmax and not from the logsumexp, in which a mask of -3e38 would have
// swallowed the count of its keys.
inline Values attention_backward(Value grad_output, const AttentionOperands& operands) {
  const auto& [query, key, value, mask, causal, scale] = operands;
  const Value grad = widen(grad_output);
  const Value weights = masked_softmax(attention_scores(operands), 3);
  const Value grad_weights =
      matmul(grad, swap_axes(repeat_heads(widen(value), query.size(1)), 2, 3));
  const Value grad_scores =
      weights * (grad_weights - sum(grad_weights * weights, {3})) * attention_scale(operands);
  return {matmul(grad_scores, repeat_heads(widen(key), query.size(1))),
          sum_shared_heads(matmul(swap_axes(grad_scores, 2, 3), widen(query)), key),
          sum_shared_heads(matmul(swap_axes(weights, 2, 3), grad), value)};
}

}  // namespace torch_ort::aten_ops
