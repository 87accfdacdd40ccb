#pragma once

#include <numbers>

#include "aten_ops/rules/sorting.h"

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
  return reshape(radius * cos(angle), call.result().shape);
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

// In (0, 1), so that logarithms and tangents are finite and not zero.
inline Value open_uniform(const Call& call, const Shape& shape) {
  return call.uniform({DType::Float64, shape}) + 0x1p-49;
}

inline Value open_uniform(const Call& call) { return open_uniform(call, call.result().shape); }

inline Value cauchy(const Call& call, Value median, Value sigma) {
  const Value angle = std::numbers::pi * (open_uniform(call) - 0.5);
  return median + sigma * sin(angle) / cos(angle);
}

inline Value integer_between(const Call& call, const Dim& low, const Dim& high) {
  const Value unit = open_uniform(call);
  return cast(unit * size_like(unit, high - low), DType::Int64) + call.builder().size(low);
}

// The second result, if the op has one, is the new noise: the slopes that were drawn.
inline Values randomized_relu(const Call& call, Value input, Value noise, Value lower, Value upper,
                              bool training) {
  const Value x = widen(input);
  const Value low = cast(lower, x.dtype());
  const Value high = cast(upper, x.dtype());
  if (training) {
    const Value slopes = where(x <= 0, low + unit_uniform(call, x.shape()) * (high - low), 1);
    return {x * widen(cast(slopes, input.dtype())), slopes};
  }
  const Value y = where(x > 0, x, x * ((low + high) / 2));
  return call.results().size() == 1 ? Values{y} : Values{y, noise};
}

inline Value checked_chance(const Call& call, Value p) {
  return guard((p >= 0) & (p <= 1), p, 0,
               call.check(Check::Kind::Runtime, "Expected p_in >= 0 && p_in <= 1"));
}

inline Value checked_deviation(const Call& call, Value deviation) {
  return guard(deviation >= 0, deviation, 0,
               call.check(Check::Kind::Runtime, "normal expects all elements of std >= 0.0"));
}

// On a CPU, shuffling is several times quicker than sorting random keys.
inline Value permutation(const Call& call) {
  const Rule by_sorting = [](Call& inner) {
    return Values{top_k(open_uniform(inner), 0, inner.result().shape[0], /*largest=*/false)};
  };
  const Shape& shape = call.result().shape;
  return kernel_or_rule(call, KernelOn::Cpu, "aten::randperm.generator",
                        {shape[0], {}, {}, {}, {}, {}, call.seed(), call.offset()},
                        {{DType::Int64, shape}}, by_sorting)[0];
}

// Without replacement, the samples are the winners of a race of exponential clocks.
inline Value multinomial(const Call& call, Value input, bool replacement) {
  const int64_t axis = input.rank() - 1;
  const Shape& shape = call.result().shape;
  const Value given = cast(input, DType::Float64);
  const Value weights =
      guard((given >= 0) & (given < kInfinity) & (sum(given, {axis}) > 0), given, 1,
            call.check(Check::Kind::Runtime,
                       "invalid multinomial distribution: the probability tensor contains "
                       "either `inf`, `nan` or element < 0, or its sum of probabilities <= 0"));
  if (!replacement || shape[axis] == 1) {
    const Value speeds = weights / -log(open_uniform(call, weights.shape()));
    return shape[axis] == 1 ? reduce(Op::ArgMax, speeds, {axis})
                            : top_k(speeds, axis, shape[axis], /*largest=*/true);
  }
  const Value bounds = cumsum(weights, axis);
  const Value drawn = open_uniform(call) * narrow(bounds, axis, bounds.size(axis) - 1, 1);
  return partition_point(bounds, shape, [&](Value bound) { return bound < drawn; });
}

}  // namespace torch_ort::aten_ops
