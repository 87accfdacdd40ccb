#pragma once

// The relatives of erf. They take and return float64.

#include "aten_ops/approximation.h"
#include "aten_ops/rules/pointwise.h"

namespace torch_ort::aten_ops {

// exp(x²) erfc(x), for x of 0 or more.
inline Value scaled_tail(Value x) {
  const Value t = 4 / (4 + x);
  return t * approximate(t, 0, 1, 18, [](long double at) {
           const long double a = 4 / at - 4;
           if (a < 100) return std::exp(a * a) * std::erfc(a) / at;
           const long double small = 1 / (2 * a * a);
           return std::numbers::inv_sqrtpi / a * (1 - small * (1 - 3 * small)) / at;
         });
}

inline Value erfc(Value x) {
  const Value tail = scaled_tail(abs(x)) * exp(-x * x);
  return where(x < 0, 2 - tail, tail);
}

inline Value erfcx(Value x) {
  const Value scaled = scaled_tail(abs(x));
  return where(x < 0, 2 * exp(x * x) - scaled, scaled);
}

inline Value log_normal_cdf(Value x) {
  const Value half_scaled = 0.5 * scaled_tail(abs(x) / std::numbers::sqrt2);
  const Value exponent = -0.5 * x * x;
  return where(x < 0, log(half_scaled) + exponent, log1p(-half_scaled * exp(exponent)));
}

// erfinv(x) / x, where w is -log(1 - x²), by bisection.
inline long double inverse_erf_ratio(long double w) {
  const long double x = std::sqrt(-std::expm1(-w));
  const long double tail = std::exp(-w) / (1 + x);
  long double root = 0;
  for (int bit = 3; bit > -50; --bit) {
    if (std::erfc(root + std::ldexp(1.0L, bit)) > tail) root += std::ldexp(1.0L, bit);
  }
  return root / x;
}

// `room` is 1 - x², which the caller may know better than x does. It is at least 1e-45.
inline Value inverse_erf(Value x, Value room) {
  const Value w = -log(room);
  const Value central = approximate(w, 0, 6.25, 14, inverse_erf_ratio);
  const Value far = approximate(sqrt(w), 2.5, 10.25, 20,
                                [](long double root) { return inverse_erf_ratio(root * root); });
  return x * where(room == 0, kInfinity, where(w < 6.25, central, far));
}

inline Value erfinv(Value x) { return inverse_erf(x, (1 - x) * (1 + x)); }

inline Value normal_quantile(Value p) {
  return std::numbers::sqrt2 * inverse_erf(2 * p - 1, 4 * p * (1 - p));
}

}  // namespace torch_ort::aten_ops
