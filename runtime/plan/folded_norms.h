#pragma once

#include <optional>

#include "runtime/graph/builder.h"

namespace torch_ort::runtime::plan {

// The norm of one row takes a launch of its own, and is done in no time. So each row of the thin
// product that follows it computes it again, in the same kernel:
//
//   y = x[K] / rms(x);  sum(y * w[N, K], axis 1)
//   becomes   sum(x / rms(x expanded to [N, K], axis 1) * w, axis 1)
//
// `row` is y, and `weight` has the axes (N, K) last. Returns y as [N, K] in the compute type, or
// nothing if it is not one row that has just been through a norm.
std::optional<graph::Value> fold_norm(graph::Value row, graph::Value weight);

}  // namespace torch_ort::runtime::plan
