#pragma once

#include <optional>

#include "runtime/plan/body.h"

namespace torch_ort::runtime::cuda {

// Gives each thread of a large reduction several rows, if those have loads or arithmetic in common.
// In a thin product, one load of the weight then serves every row of the other operand:
//
//   for m, n: sum(x[m, k] * w[n, k])
//   becomes   for n: sum(x[0, k] * w[n, k]), sum(x[1, k] * w[n, k])
std::optional<plan::Body> unroll_and_jam(const plan::Body& body);

}  // namespace torch_ort::runtime::cuda
