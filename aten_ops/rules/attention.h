#pragma once

#include "aten_ops/rule.h"
#include "runtime/graph/attention.h"

namespace torch_ort::aten_ops {

// PyTorch pads this op's logsumexp to a multiple of 32, or leaves it empty.
inline Values dropout_attention(const Call& call, AttentionOperands operands, double chance) {
  operands.dropout = {chance, call.seed(), call.offset()};
  Values results = attention(operands);
  const Value rows = iota(call.builder(), call.result(1).shape[2]);
  results[1] = gather(results[1], within(rows, operands.query.size(2)), 2);
  return results;
}

inline Values dropout_attention_backward(Value grad, AttentionOperands operands, Value output,
                                         Value logsumexp,
                                         const AttentionOperands::Dropout& dropout) {
  operands.dropout = dropout;
  Values results =
      attention_gradients(operands, grad, output, narrow(logsumexp, 2, 0, operands.query.size(2)));
  results.push_back(grad);  // in the place of the mask's gradient, which is never asked for
  return results;
}

}  // namespace torch_ort::aten_ops
