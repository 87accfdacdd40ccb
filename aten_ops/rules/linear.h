#pragma once

#include "aten_ops/rule.h"
#include "runtime/graph/simplify.h"

namespace torch_ort::aten_ops {

// With a beta of 0, not even a NaN in the bias shows.
inline Value add_bias(Value product, Value bias, Value beta, Value alpha) {
  const DType dtype = compute_type(product.dtype());
  const Value scaled = widen(product) * cast(alpha, dtype);
  return is_constant(beta, 0) ? scaled : scaled + widen(bias) * cast(beta, dtype);
}

// beta * bias + alpha * a @ b
inline Value add_product(const Call& call, Value bias, Value a, Value b, Value beta, Value alpha) {
  if (is_constant(beta, 1) && is_constant(alpha, 1) && a.rank() == 2) {
    return call.builder().add(Op::Gemm, {a, b, bias}, call.result());
  }
  return add_bias(matmul(a, b), bias, beta, alpha);
}

// The sum of a batch of products is one product, with the batch in the inner axis.
inline Value summed_products(Value a, Value b) {
  const Dim inner = a.size(0) * a.size(2);
  return matmul(reshape(swap_axes(a, 0, 1), {a.size(1), inner}), reshape(b, {inner, b.size(2)}));
}

inline Value cross(Value a, Value b, int64_t dim) {
  const int64_t axis = wrap_axis(dim, a.rank());
  const auto rotated = [&](Value x, int64_t by) {
    return gather(widen(x), fmod(iota(x.builder(), 3) + by, 3), axis);
  };
  return rotated(a, 1) * rotated(b, 2) - rotated(a, 2) * rotated(b, 1);
}

}  // namespace torch_ort::aten_ops
