#pragma once

#include "aten_ops/rule.h"
#include "runtime/graph/functions.h"

namespace torch_ort::aten_ops {

inline Value logsumexp_of_scores(const AttentionOperands& operands) {
  const Value scores = attention_scores(operands);
  const Value peak = reduce(Op::ReduceMax, scores, {3});
  const Value total = where(peak == -kInfinity, 0, peak + log(sum(exp(scores - peak), {3})));
  return reshape(total, {scores.size(0), scores.size(1), scores.size(2)});
}

// The other results of an attention op are state for its own backward kernel. The backward rule
// starts again from the operands, so they are left as zeros.
inline Values attention_without_state(const Call& call, const AttentionOperands& operands) {
  Values results{attention(operands)};
  while (results.size() < call.results().size()) {
    results.push_back(full(call.builder(), call.result(results.size()), 0));
  }
  return results;
}

}  // namespace torch_ort::aten_ops
