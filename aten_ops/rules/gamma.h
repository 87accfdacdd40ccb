#pragma once

// The relatives of the gamma function. They take and return float64. Each steps its argument up
// until an asymptotic series holds, and reflects a negative one.

#include <array>

#include "aten_ops/approximation.h"
#include "aten_ops/rule.h"

namespace torch_ort::aten_ops {

inline constexpr int kGammaSteps = 6;
// The Bernoulli numbers B(2), B(4) and so on.
inline constexpr std::array kBernoulli{1.0 / 6,   -1.0 / 30, 1.0 / 42,
                                       -1.0 / 30, 5.0 / 66,  -691.0 / 2730};

// The sum over even n of weight(n) B(n) / z^n.
template <class Weight>
Value bernoulli_series(Value z, const Weight& weight) {
  const Value small = 1 / (z * z);
  Value total = z.builder().constant(z.dtype(), 0);
  for (int n = 2 * std::ssize(kBernoulli); n > 0; n -= 2) {
    total = (total + weight(n) * kBernoulli.at(n / 2 - 1)) * small;
  }
  return total;
}

// Pi times x, less whole half turns.
inline Value half_turns(Value x) { return std::numbers::pi * (x - round(x)); }

inline Value lgamma(Value x) {
  const Value a = where(x < 0.5, 1 - x, x);
  Value rising = a;
  for (int step = 1; step < kGammaSteps; ++step) rising = rising * (a + step);
  const Value z = a + kGammaSteps;
  const Value at_a = (z - 0.5) * log(z) - z + std::log(2 * std::numbers::pi) / 2 - log(rising) +
                     z * bernoulli_series(z, [](int n) { return 1.0 / (n * (n - 1)); });
  const Value result = where(x < 0.5, log(std::numbers::pi / abs(sin(half_turns(x)))) - at_a, at_a);
  return where(abs(x) == kInfinity, kInfinity, where((x == 1) | (x == 2), 0, result));
}

inline Value digamma(Value x) {
  const Value a = where(x < 0.5, 1 - x, x);
  const Value z = a + kGammaSteps;
  Value at_a = log(z) - 0.5 / z - bernoulli_series(z, [](int n) { return 1.0 / n; });
  for (int step = 0; step < kGammaSteps; ++step) at_a = at_a - 1 / (a + step);
  const Value angle = half_turns(x);
  const Value reflected =
      where(angle == 0, kNaN, at_a - std::numbers::pi * cos(angle) / sin(angle));
  return where(x == 0, -1 / x, where(x < 0.5, reflected, at_a));
}

// The sum of (q + k)^-s over k from 0, for a positive q, by Euler and Maclaurin's formula.
inline Value power_sum(Value s, Value q) {
  const Value z = q + kGammaSteps;
  const auto weight = [&](int n) {
    Value rising = s / 2;
    for (int k = 1; k < n - 1; ++k) rising = rising * (s + k) / (k + 2);
    return rising;
  };
  const Value scale = pow(z, 1 - s);
  Value total = where(scale == 0, 0, scale * (1 / (s - 1) + 0.5 / z + bernoulli_series(z, weight)));
  for (int step = 0; step < kGammaSteps; ++step) total = total + pow(q + step, -s);
  return total;
}

inline Value zeta(Value s, Value q) {
  const Value start = where(q > 0, q, q - floor(q));
  const Value negative_terms = pow(-1, s) * (power_sum(s, 1 - start) - power_sum(s, 1 - q));
  const Value total = power_sum(s, start) + where(q > 0, 0, negative_terms);
  const Value is_pole = (s == 1) | ((q <= 0) & (q == floor(q)));
  // PyTorch's series gives NaN for an infinite q, and not the limit.
  return where(s < 1, kNaN, where(is_pole, kInfinity, where(q == kInfinity, kNaN, total)));
}

// As in PyTorch, the sine misses its zeros, so the poles below 0 are huge and not infinite.
inline Value trigamma(Value x) {
  const Value at_a = power_sum(x.builder().constant(x.dtype(), 2), where(x < 0.5, 1 - x, x));
  const Value ratio = std::numbers::pi / sin(std::numbers::pi * x);
  return where(x < 0.5, ratio * ratio - at_a, at_a);
}

inline Value polygamma(int64_t n, Value x) {
  if (n < 2) return n == 0 ? digamma(x) : trigamma(x);
  const double factor = (n % 2 == 1 ? 1 : -1) * std::tgamma(static_cast<double>(n + 1));
  return factor * zeta(x.builder().constant(x.dtype(), n + 1), x);
}

}  // namespace torch_ort::aten_ops
