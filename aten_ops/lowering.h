#pragma once

// From a call of a row of the op table to nodes. The tape and FX graphs both come this way.

#include "aten_ops/operator.h"

namespace torch_ort::aten_ops {

// One Aten node (runtime/graph/aten_call.h) whose body is the row's rule. If the first result has
// no elements, it is the rule's nodes instead.
Values lower_whole(const Operator& op, Call& call);

// The rule's nodes, unless the row has a `kernel`, so that the planner has a choice.
inline Values lower(const Operator& op, Call& call) {
  const bool has_choice = op.is_kernel_faster_on_cpu || op.is_kernel_faster_on_gpu;
  return has_choice ? lower_whole(op, call) : op.rule(call);
}

}  // namespace torch_ort::aten_ops
