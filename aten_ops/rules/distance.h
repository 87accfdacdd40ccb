#pragma once

#include "aten_ops/rules/reduction.h"

namespace torch_ort::aten_ops {

inline Value lengths(const Call& call, Value differences, double p) {
  const Value order = call.builder().constant(DType::Float64, p);
  return reshape(norm_over(differences, order, {differences.rank() - 1}), call.result().shape);
}

inline Value cross_distances(const Call& call, Value a, Value b, double p) {
  return lengths(call, unsqueeze(widen(a), a.rank() - 1) - unsqueeze(widen(b), b.rank() - 2), p);
}

// The pairs are the upper triangle, row by row. The row of each is the root of a quadratic.
inline Value pair_distances(const Call& call, Value rows, double p) {
  Builder& g = call.builder();
  const Value pair = iota(g, call.result().shape[0]);
  const Value count = g.size(rows.size(0));
  const Value middle = cast(count, DType::Float64) - 0.5;
  const Value first =
      cast(middle - sqrt(middle * middle - 2 * cast(pair, DType::Float64) - 1), DType::Int64);
  const Value second = pair - count * first + first * (first + 1) / 2 + first + 1;
  const auto take = [&](Value at) { return widen(gather(rows, within(at, rows.size(0)), 0)); };
  return lengths(call, take(first) - take(second), p);
}

}  // namespace torch_ort::aten_ops
