#pragma once

#include "aten_ops/cpu_packing.h"
#include "aten_ops/rule.h"
#include "runtime/graph/products.h"
#include "runtime/graph/simplify.h"
#include "runtime/graph/size_queries.h"

namespace torch_ort::aten_ops {

// The product has not been rounded to a half type, where it could overflow before it is scaled.
// With a beta of 0, not even a NaN in the bias shows.
inline Value add_bias(Value product, Value bias, Value beta, Value alpha) {
  const DType dtype = product.dtype();
  const Value scaled = product * cast(alpha, dtype);
  return is_constant(beta, 0) ? scaled : scaled + widen(bias) * cast(beta, dtype);
}

// beta * bias + alpha * a @ b
inline Value add_product(const Call& call, Value bias, Value a, Value b, Value beta, Value alpha) {
  if (is_constant(beta, 1) && is_constant(alpha, 1) && a.rank() == 2) {
    return call.builder().add(Op::Gemm, {a, b, bias}, call.result());
  }
  return add_bias(matmul(widen(a), widen(b)), bias, beta, alpha);
}

inline Value linear(const Call& call, Value input, Value weight, std::optional<Value> bias) {
  const Value rows =
      reshape(input, {product(std::span(input.shape()).first(input.rank() - 1)), input.size(-1)});
  const Value columns = swap_axes(weight, 0, 1);
  const TensorType type{input.dtype(), {rows.size(0), weight.size(0)}};
  return reshape(
      bias ? call.builder().add(Op::Gemm, {rows, columns, *bias}, type) : matmul(rows, columns),
      call.result().shape);
}

// The sum of a batch of products is one product, with the batch in the inner axis.
inline Value summed_products(Value a, Value b) {
  const Dim inner = a.size(0) * a.size(2);
  return matmul(reshape(swap_axes(a, 0, 1), {a.size(1), inner}), reshape(b, {inner, b.size(2)}));
}

// As in a slice, an end may lie past the axis.
inline Value checked_ends(const Call& call, Value ends, const Dim& size) {
  const Value indices = iota(call.builder(), ends.size(0));
  const Value starts = where(indices == 0, 0, gather(ends, maximum(indices - 1, 0), 0));
  const Check check = call.check(Check::Kind::Runtime, "the offsets are negative or decrease");
  return guard(~any(ends < starts, {0}), minimum(ends, size_like(ends, size)), 0, check);
}

// Rows past the last group, which PyTorch leaves as they were in memory, are zeros.
inline Value grouped_product(const Call& call, Value a, Value b, std::optional<Value> offsets) {
  if (!offsets) return matmul(a, b);
  if (a.rank() == 3) {
    return swap_axes(grouped_product(call, swap_axes(b, 0, 1), swap_axes(a, 1, 2), offsets), 0, 1);
  }
  const Value ends = checked_ends(call, *offsets, a.size(b.rank() == 3 ? 0 : 1));
  const Value products = grouped_matmul(a, b, ends);
  if (b.rank() == 2) return products;
  const Value last = cast(narrow(ends, 0, ends.size(0) - 1, 1), DType::Int64);
  return where(coordinates(call.builder(), products.shape(), 0) < last, products, 0);
}

inline Values grouped_gradients(const Call& call, Value x, Value weight, Value offsets,
                                Value grad) {
  return {grouped_product(call, grad, swap_axes(weight, 1, 2), offsets),
          grouped_product(call, swap_axes(x, 0, 1), grad, offsets)};
}

inline Value cross(Value a, Value b, int64_t dim) {
  const int64_t axis = wrap_axis(dim, a.rank());
  const auto rotated = [&](Value x, int64_t by) {
    return gather(widen(x), fmod(iota(x.builder(), 3) + by, 3), axis);
  };
  return rotated(a, 1) * rotated(b, 2) - rotated(a, 2) * rotated(b, 1);
}

}  // namespace torch_ort::aten_ops
