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
  return reshape(sum(reshape(widen(grad), grouped), {2}), like.shape());
}

// The weights come from a softmax and not from the logsumexp, in which a mask of -3e38 would have
// swallowed the count of its keys. Like PyTorch's fused kernels, it multiplies in the operands'
// precision; only the logits need more.
inline Values attention_backward(Value grad, const AttentionOperands& operands) {
  const auto& [query, key, value, mask, causal, scale] = operands;
  const Value weights = masked_softmax(attention_scores(operands), 3);
  const Value grad_weights =
      widen(matmul(grad, swap_axes(repeat_heads(value, query.size(1)), 2, 3)));
  const Value grad_scores =
      cast(weights * (grad_weights - sum(grad_weights * weights, {3})) * attention_scale(operands),
           grad.dtype());
  return {matmul(grad_scores, repeat_heads(key, query.size(1))),
          sum_shared_heads(matmul(swap_axes(grad_scores, 2, 3), query), key),
          sum_shared_heads(matmul(swap_axes(cast(weights, grad.dtype()), 2, 3), grad), value)};
}

}  // namespace torch_ort::aten_ops
