#pragma once

#include <algorithm>

#include "aten_ops/rule.h"
#include "runtime/graph/functions.h"
#include "runtime/graph/simplify.h"

namespace torch_ort::aten_ops {

// The axes that a `dim` argument names. None, or an empty list, means all of them.
inline Ints reduced_axes(Value x, const std::optional<Ints>& dim) {
  if (!dim || dim->empty() || x.rank() == 0) return axis_range(0, x.rank());
  Ints axes = *dim;
  for (int64_t& axis : axes) axis = wrap_axis(axis, x.rank());
  return axes;
}

inline Value reduce_to_result(const Call& call, Op op, Value x, const std::optional<Ints>& dim) {
  return reshape(reduce(op, x, reduced_axes(x, dim)), call.result().shape);
}

// Sums are taken of values that are already in the result's dtype.
inline Value summand(const Call& call, Value x) { return widen(cast(x, call.result().dtype)); }

inline Value total(const Call& call, Value x, const std::optional<Ints>& dim) {
  return reduce_to_result(call, Op::ReduceSum, summand(call, x), dim);
}

inline Value average(const Call& call, Value x, const std::optional<Ints>& dim) {
  const Value wide = cast(x, compute_type(call.result().dtype));
  return reshape(mean(wide, reduced_axes(x, dim)), call.result().shape);
}

inline Value variance(const Call& call, Value x, const std::optional<Ints>& dim,
                      const std::optional<Value>& correction) {
  const Ints axes = reduced_axes(x, dim);
  const Value biased = moments(widen(x), axes).variance;
  const Value count = size_like(biased, product(permuted(x.shape(), axes)));
  const Value freedom = correction ? count - cast(*correction, count.dtype()) : count - 1;
  return reshape(biased * (count / maximum(freedom, 0)), call.result().shape);
}

// The mean that a variance is taken about.
inline Value center(const Call& call, Value x, const std::optional<Ints>& dim) {
  return reshape(moments(widen(x), reduced_axes(x, dim)).mean, call.result().shape);
}

inline Value position_of(const Call& call, Op op, Value x, std::optional<int64_t> dim) {
  if (!dim) return reduce_to_result(call, op, flatten(x), {});
  return reduce_to_result(call, op, at_least_1d(x), Ints{*dim});
}

inline Value any_true(const Call& call, Value x, const std::optional<Ints>& dim) {
  // Unlike other reductions, any() and all() take an empty list to mean no axis.
  const Ints axes = dim && dim->empty() ? Ints{} : reduced_axes(x, dim);
  return reshape(any(cast(x, DType::Bool), axes), call.result().shape);
}

inline Value all_true(const Call& call, Value x, const std::optional<Ints>& dim) {
  return ~any_true(call, ~cast(x, DType::Bool), dim);
}

inline Value softmax(Op op, Value x, int64_t dim) {
  const Value logits = at_least_1d(widen(x));
  const Attributes attributes{{"axis", wrap_axis(dim, x.rank())}};
  return reshape(x.builder().add(op, {logits}, logits.type(), attributes), x.shape());
}

inline Value softmax_backward(Value grad, Value output, int64_t dim) {
  const Ints axes = reduced_axes(output, Ints{dim});
  return widen(output) * (widen(grad) - sum(widen(grad) * widen(output), axes));
}

inline Value log_softmax_backward(Value grad, Value output, int64_t dim) {
  return widen(grad) - exp(widen(output)) * sum(widen(grad), reduced_axes(output, Ints{dim}));
}

inline std::optional<Ints> as_list(std::optional<int64_t> dim) {
  return dim ? std::optional(Ints{*dim}) : std::nullopt;
}

// The orders that have a formula of their own are constants, by the table's `fixed` column.
inline Value norm_over(Value x, Value order, const Ints& axes) {
  if (is_constant(order, 0)) return sum(cast(x != 0, x.dtype()), axes);
  if (is_constant(order, 1)) return sum(abs(x), axes);
  if (is_constant(order, 2)) return sqrt(sum(x * x, axes));
  if (is_constant(order, kInfinity)) return reduce(Op::ReduceMax, abs(x), axes);
  if (is_constant(order, -kInfinity)) return reduce(Op::ReduceMin, abs(x), axes);
  const Value p = cast(order, x.dtype());
  return pow(sum(pow(abs(x), p), axes), 1 / p);
}

inline Value vector_norm(const Call& call, Value x, const std::optional<Value>& order,
                         const std::optional<Ints>& dim) {
  const Value p = order ? *order : call.builder().constant(DType::Int64, 2);
  return reshape(norm_over(summand(call, x), p, reduced_axes(x, dim)), call.result().shape);
}

inline Value distance(const Call& call, Value a, Value b, Value order) {
  const Value difference = summand(call, a) - summand(call, b);
  return reshape(norm_over(difference, order, axis_range(0, difference.rank())), {});
}

// Scales down each slice along `dim` whose norm is over the limit.
inline Value renorm(Value input, Value order, int64_t dim, Value limit) {
  const Value x = widen(input);
  Ints axes = axis_range(0, x.rank());
  std::erase(axes, wrap_axis(dim, x.rank()));
  const Value norms = norm_over(x, order, axes);
  const Value most = cast(limit, x.dtype());
  return x * where(norms > most, most / (norms + 1e-7), 1);
}

inline Value diagonal(Value x) {
  const Value steps = iota(x.builder(), min(x.size(0), x.size(1)));
  return gather(flatten(x), steps * size_like(steps, x.size(1) + 1), 0);
}

}  // namespace torch_ort::aten_ops
