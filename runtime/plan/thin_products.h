#pragma once

#include <optional>

#include "runtime/graph/builder.h"
#include "runtime/plan/target.h"

namespace torch_ort::runtime::plan {

// A rewriter. A product of a few rows takes as long as reading its other operand. As a reduction,
// it shares a kernel with what computes that operand and with what follows:
//
//   x[1, K] @ w[N, K].T   becomes   sum(x[1, 1, K] * w[1, N, K], axis 2)
//
// So does any product of integers, which the library lacks.
std::optional<graph::Value> reduce_thin_product(const graph::Node& node,
                                                const graph::Values& inputs, const Target& target);

}  // namespace torch_ort::runtime::plan
