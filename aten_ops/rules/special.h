#pragma once

// Functions that are built from exp and log, in forms that neither overflow early nor lose digits
// near 0.

#include <numbers>

#include "aten_ops/rules/pointwise.h"

namespace torch_ort::aten_ops {

// Beyond this, 1 + x * x is x * x even in float64.
inline constexpr double kLarge = 1e8;

// An odd function, from its value at abs(x).
inline Value odd(Value x, Value at_magnitude) {
  return where(x == 0, x, where(x < 0, -at_magnitude, at_magnitude));
}

inline Value half_exp(Value x) {
  const Value root = exp(0.5 * x);
  return 0.5 * root * root;
}

inline Value sinh(Value x) {
  const Value grown = expm1(abs(x));
  return odd(x, where(abs(x) < 20, 0.5 * (grown + grown / (grown + 1)), half_exp(abs(x))));
}

inline Value asinh(Value x) {
  const Value a = abs(x);
  return odd(
      x, where(a > kLarge, log(a) + std::numbers::ln2, log1p(a + a * a / (1 + sqrt(1 + a * a)))));
}

inline Value acosh(Value x) {
  const Value moderate = log1p(x - 1 + sqrt((x - 1) * (x + 1)));
  return where(x < 1, kNaN, where(x > kLarge, log(x) + std::numbers::ln2, moderate));
}

// In float64, so that the logarithm of a power of the base is a whole number once it is rounded.
inline Value log_in_base(Value x, double log_of_base) {
  return cast(log(cast(x, DType::Float64)) / log_of_base, x.dtype());
}

inline Value hypot(Value a, Value b) {
  const Value longer = maximum(abs(a), abs(b));
  const Value ratio = where(longer == 0, 0, minimum(abs(a), abs(b)) / longer);
  return where((abs(a) == kInfinity) | (abs(b) == kInfinity), kInfinity,
               longer * sqrt(1 + ratio * ratio));
}

inline Value log_add_exp(Value a, Value b) {
  // Equal infinities have no difference.
  return maximum(a, b) + log1p(exp(where(a == b, 0, -abs(a - b))));
}

}  // namespace torch_ort::aten_ops
