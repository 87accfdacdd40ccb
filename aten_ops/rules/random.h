#pragma once

#include <numbers>

#include "aten_ops/rule.h"

namespace torch_ort::aten_ops {

inline Value unit_uniform(const Call& call, const Shape& shape) {
  const bool is_double = call.result().dtype == DType::Float64;
  return call.uniform({is_double ? DType::Float64 : DType::Float32, shape});
}

inline Value uniform_between(const Call& call, Value low, Value high) {
  const auto& [dtype, shape] = call.result();
  const Value unit = unit_uniform(call, shape);
  const Value start = cast(low, unit.dtype());
  const Value rounded = cast(start + unit * (cast(high, unit.dtype()) - start), dtype);
  // Rounding must not reach the open end.
  return where(rounded == cast(high, dtype), cast(low, dtype), rounded);
}

inline Value uniform_below_one(const Call& call) {
  Builder& g = call.builder();
  return uniform_between(call, g.constant(DType::Float64, 0), g.constant(DType::Float64, 1));
}

// Box and Muller's transform.
inline Value standard_normal(const Call& call) {
  Shape pairs = call.result().shape;
  pairs.insert(pairs.begin(), 2);
  const Value unit = unit_uniform(call, pairs);
  const Value radius = sqrt(-2 * log(1 - narrow(unit, 0, 0, 1)));
  const Value angle = 2 * std::numbers::pi * narrow(unit, 0, 1, 1);
  return reshape(radius * apply(Op::Cos, {angle}), call.result().shape);
}

inline Value normal(const Call& call, Value mean, Value deviation) {
  const Value standard = standard_normal(call);
  return cast(mean, standard.dtype()) + cast(deviation, standard.dtype()) * standard;
}

inline Value bernoulli(const Call& call, Value chance) {
  return call.uniform({DType::Float32, call.result().shape}) < cast(chance, DType::Float32);
}

// As in PyTorch, a dropped NaN stays NaN.
inline Value apply_mask(Value x, Value mask, Value scale) {
  const Value wide = widen(x);
  return wide * cast(mask, wide.dtype()) * cast(scale, wide.dtype());
}

inline Values dropout(const Call& call, Value x, Value p) {
  const Value kept = bernoulli(call, 1 - p);
  return {apply_mask(x, kept, where(p == 1, 0, 1 / (1 - p))), kept};
}

}  // namespace torch_ort::aten_ops
