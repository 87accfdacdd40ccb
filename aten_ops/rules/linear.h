#pragma once

#include "aten_ops/rule.h"
#include "runtime/graph/simplify.h"

namespace torch_ort::aten_ops {

// beta * bias + alpha * a @ b. With a beta of 0, not even a NaN in the bias shows.
inline Value add_product(const Call& call, Value bias, Value a, Value b, Value beta, Value alpha) {
  if (is_constant(beta, 1) && is_constant(alpha, 1) && a.rank() == 2) {
    return call.builder().add(Op::Gemm, {a, b, bias}, call.result());
  }
  const DType dtype = compute_type(a.dtype());
  const Value scaled = widen(matmul(a, b)) * cast(alpha, dtype);
  return is_constant(beta, 0) ? scaled : scaled + widen(bias) * cast(beta, dtype);
}

}  // namespace torch_ort::aten_ops
