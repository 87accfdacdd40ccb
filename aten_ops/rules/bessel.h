#pragma once

// Bessel functions of order 0 and 1. They take and return float64. Each has one polynomial near 0,
// for what is left without its logarithm, and one in 1 / x for what is left without its growth.

#include "aten_ops/approximation.h"
#include "aten_ops/rule.h"

namespace torch_ort::aten_ops {

// x times `even` if the order is odd.
inline Value with_parity(int order, Value x, Value even) { return order == 0 ? even : x * even; }

// exp(-|x|) I(x)
inline Value scaled_bessel_i(int order, Value x) {
  const auto scaled = [order](long double a) {
    return std::exp(-a) * std::cyl_bessel_il(order, a);
  };
  const Value a = abs(x);
  const Value near =
      approximate(a, 0, 8, 22, [&](long double at) { return scaled(at) / std::pow(at, order); });
  const Value far = approximate(8 / a, 0, 1, 8,
                                [&](long double at) { return scaled(8 / at) * std::sqrt(8 / at); });
  const Value sign = cast(x > 0, x.dtype()) * 2 - 1;
  return where(a <= 8, with_parity(order, x, near), with_parity(order, sign, far / sqrt(a)));
}

inline Value bessel_i(int order, Value x) { return exp(abs(x)) * scaled_bessel_i(order, x); }

// A function of the second kind below `limit`: `factor` times the logarithm times the function of
// the first kind, and a series in x², over x if the order is 1.
template <class Function>
Value second_kind_near_zero(int order, Value x, double limit, double factor, Value first_kind,
                            const Function& first, const Function& second) {
  const Value rest = approximate(x * x, 0, limit * limit, 14, [&](long double square) {
    const long double at = std::sqrt(square);
    return (second(order, at) - factor * std::log(at) * first(order, at)) * std::pow(at, order);
  });
  const Value logarithmic = where((x == 0) & (first_kind == 0), 0, factor * log(x) * first_kind);
  return logarithmic + (order == 0 ? rest : rest / abs(x));
}

// exp(x) K(x)
inline Value scaled_bessel_k(int order, Value x) {
  const Value near = second_kind_near_zero(order, x, 2, order == 0 ? -1 : 1, bessel_i(order, x),
                                           std::cyl_bessel_il, std::cyl_bessel_kl);
  const Value far = approximate(2 / x, 0, 1, 14, [order](long double at) {
    return std::exp(2 / at) * std::cyl_bessel_kl(order, 2 / at) * std::sqrt(2 / at);
  });
  return where(x <= 2, exp(x) * near, far / sqrt(x));
}

inline Value bessel_k(int order, Value x) { return exp(-x) * scaled_bessel_k(order, x); }

struct Wave {
  Value j;
  Value y;
};

// From 8 on, J + iY is exp(ix) / sqrt(x) times a complex number that changes slowly.
inline Wave bessel_wave(int order, Value x) {
  const auto slow = [&](bool imaginary) {
    return approximate(8 / x, 0, 1, 10,
                       [=](long double at) {
                         const long double a = 8 / at;
                         const long double j = std::cyl_bessel_jl(order, a) * std::sqrt(a);
                         const long double y = std::cyl_neumannl(order, a) * std::sqrt(a);
                         return imaginary ? y * std::cos(a) - j * std::sin(a)
                                          : j * std::cos(a) + y * std::sin(a);
                       }) /
           sqrt(x);
  };
  const Value p = slow(false);
  const Value q = slow(true);
  return {p * cos(x) - q * sin(x), p * sin(x) + q * cos(x)};
}

inline Value bessel_j(int order, Value x) {
  const Value near = approximate(x * x, 0, 64, 14, [order](long double square) {
    return std::cyl_bessel_jl(order, std::sqrt(square)) / std::pow(square, 0.5L * order);
  });
  return where(abs(x) <= 8, with_parity(order, x, near),
               with_parity(order, x / abs(x), bessel_wave(order, abs(x)).j));
}

inline Value bessel_y(int order, Value x) {
  const Value near =
      second_kind_near_zero(order, x, 8, 2 * std::numbers::inv_pi, bessel_j(order, x),
                            std::cyl_bessel_jl, std::cyl_neumannl);
  return where(x <= 8, near, bessel_wave(order, x).y);
}

}  // namespace torch_ort::aten_ops
