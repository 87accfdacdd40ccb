#pragma once

// Functions that are built from exp, log and atan, in forms that neither overflow early nor lose
// digits near 0.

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

inline Value log_add_exp2(Value a, Value b) {
  return maximum(a, b) + log1p(pow(2, where(a == b, 0, -abs(a - b)))) * std::numbers::log2e;
}

inline Value atan2(Value y, Value x) {
  const Value acute = atan(where(abs(x) == abs(y), cast(x != 0, x.dtype()), abs(y / x)));
  const Value angle = where(is_negative(x), std::numbers::pi - acute, acute);
  return where(is_negative(y), -angle, angle);
}

// sin(x) / x, which is 1 at 0.
inline Value sine_ratio(Value x) { return where(x == 0, 1, sin(x) / x); }

// x * y, where a zero x wins against an infinite y.
inline Value times_log(Value x, Value argument, Value logarithm) {
  return where((x == 0) & ~is_nan(argument), 0, x * logarithm);
}

// As in PyTorch, a negative epsilon is none.
inline Value logit(Value x, std::optional<double> epsilon) {
  if (epsilon >= 0) x = where(x < *epsilon, *epsilon, where(x > 1 - *epsilon, 1 - *epsilon, x));
  return log(x / (1 - x));
}

inline Value logit_backward(Value grad, Value x, std::optional<double> epsilon) {
  const double margin = std::max(epsilon.value_or(0), 0.0);
  return where((x < margin) | (x > 1 - margin), epsilon >= 0 ? 0 : kNaN, grad / (x * (1 - x)));
}

}  // namespace torch_ort::aten_ops
