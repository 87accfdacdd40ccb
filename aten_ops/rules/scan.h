#pragma once

#include "aten_ops/rules/reduction.h"
#include "aten_ops/rules/special.h"
#include "runtime/graph/size_queries.h"

namespace torch_ort::aten_ops {

// ONNX has only a running sum. Other scans take a step for each doubling of the distance covered,
// so they must know a bound on the axis's size. `combine` takes the earlier values and the later
// ones.
template <class Combine>
Values scan(Values state, int64_t axis, const Combine& combine) {
  const Shape shape = state[0].shape();
  const Value steps = iota(state[0].builder(), shape[axis]);
  const int64_t longest = upper_bound(shape[axis]);
  for (int64_t distance = 1; distance < longest; distance *= 2) {
    Values earlier;
    for (const Value part : state)
      earlier.push_back(gather(part, maximum(steps - distance, 0), axis));
    const Values combined = combine(earlier, state);
    const Value has_earlier = along_axis(steps >= distance, axis, std::ssize(shape));
    for (size_t i = 0; i < state.size(); ++i) state[i] = where(has_earlier, combined[i], state[i]);
  }
  return state;
}

inline Value running(Value x, int64_t dim, Value (*combine)(Value, Value)) {
  const auto step = [&](const Values& a, const Values& b) { return Values{combine(a[0], b[0])}; };
  return reshape(scan({at_least_1d(x)}, wrap_axis(dim, x.rank()), step)[0], x.shape());
}

inline Value running_sum(const Call& call, Value x, int64_t dim) {
  return reshape(cumsum(at_least_1d(summand(call, x)), wrap_axis(dim, x.rank())), x.shape());
}

// In float64, a stretch of factors seldom overflows where the whole product would not. When it does
// so after a zero, the product is NaN, which finite factors cannot mean.
inline Value running_product(const Call& call, Value x, int64_t dim) {
  const auto multiply = [](Value a, Value b) { return a * b; };
  const Value factors = summand(call, x);
  if (!is_floating(factors.dtype())) return running(factors, dim, multiply);
  const Value products = running(cast(factors, DType::Float64), dim, multiply);
  const Value all_finite = cumsum(at_least_1d(factors * 0), wrap_axis(dim, x.rank())) == 0;
  return where(is_nan(products) & reshape(all_finite, x.shape()), 0, products);
}

// Of equals, and of NaNs, the last one wins.
inline Values running_extremum(Value input, int64_t dim, bool greatest) {
  const Value x = at_least_1d(input);
  const int64_t axis = wrap_axis(dim, x.rank());
  const Value positions = expand(coordinates(x.builder(), x.shape(), axis), x.shape());
  const Values best = scan({x, positions}, axis, [&](const Values& a, const Values& b) {
    const Value later = (b[0] != b[0]) | (greatest ? b[0] >= a[0] : b[0] <= a[0]);
    return Values{where(later, b[0], a[0]), where(later, b[1], a[1])};
  });
  return {reshape(best[0], input.shape()), reshape(best[1], input.shape())};
}

}  // namespace torch_ort::aten_ops
