#pragma once

// The float32 functions that activations are made of. Each is within 2 units in the last place. The
// polynomials are fitted for the least relative error on the ranges that they are used in.

#include "runtime/cpu/simd/vector.h"

namespace torch_ort::runtime::cpu::CPU_CAPABILITY {

// The coefficients start with the constant one.
template <class... Rest>
Floats polynomial(Floats x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(first);
  } else {
    return polynomial(x, rest...) * x + first;
  }
}

inline Floats magnitude(Floats x) {
  return std::bit_cast<Floats>(std::bit_cast<Words>(x) & INT32_MAX);
}

inline Floats with_sign_of(Floats x, Floats positive) {
  return std::bit_cast<Floats>(std::bit_cast<Words>(positive) |
                               (std::bit_cast<Words>(x) & INT32_MIN));
}

inline Floats at_most(Floats x, float limit) { return less_or_second(splat(limit), x); }
inline Floats at_least(Floats x, float limit) { return greater_or_second(splat(limit), x); }

inline Floats zero_where(Words mask, Floats x) {
  return std::bit_cast<Floats>(std::bit_cast<Words>(x) & ~mask);
}

// `x` times 2 to the power of a whole number. In one step, that power must be a normal float.
template <int Steps>
Floats scaled(Floats x, Floats whole) {
#ifdef __AVX512F__
  return _mm512_scalef_ps(x, whole);
#else
  const auto power = [](Words exponent) { return std::bit_cast<Floats>((exponent + 127) << 23); };
  const Words exponent = __builtin_convertvector(whole, Words);
  if constexpr (Steps == 1) return x * power(exponent);
  return x * power(exponent >> 1) * power(exponent - (exponent >> 1));
#endif
}

inline Floats nearest_whole(Floats x) {
  constexpr float kRounder = 0x1.8p23F;  // a sum with it has no bits for a fraction
  return x + kRounder - kRounder;
}

// For an x within half of log(2) from 0.
inline Floats small_exp(Floats x) {
  return polynomial(x, 1, 1.0F, 0.49999994F, 0.166665196F, 0.0416684076F, 0.00836891402F,
                    0.00138141902F);
}

// exp(x) is the first times 2 to the power of the second.
inline std::pair<Floats, Floats> split_exp(Floats x) {
  const Floats whole = nearest_whole(x * 1.44269504F);
  return {small_exp(x - whole * 0.693359375F + whole * 2.12194440e-4F), whole};
}

// Where the result is neither subnormal nor infinite.
inline Floats moderate_exp(Floats x) {
  const auto [fraction, exponent] = split_exp(x);
  return scaled<1>(fraction, exponent);
}

inline Floats exp(Floats x) {
  // Masks make these common, and an underflow takes a hundred cycles on some processors.
  const Words vanishes = x < -104;
  const auto [fraction, exponent] = split_exp(zero_where(vanishes, at_most(x, 89)));
  return zero_where(vanishes, scaled<2>(fraction, exponent));
}

inline Floats exp2(Floats x) {
  const Floats bounded = at_least(at_most(x, 129), -151);
  const Floats whole = nearest_whole(bounded);
  return scaled<2>(small_exp((bounded - whole) * 0.693147181F), whole);
}

// For an x that is not positive. What would be subnormal is 0.
inline Floats falling_exp(Floats x) { return zero_where(x < -87, moderate_exp(at_least(x, -87))); }

inline Floats one_plus_exp(Floats x) {
  const auto [fraction, exponent] = split_exp(at_least(at_most(x, 89), -20));
  if constexpr (kVectorBytes == 64) return scaled<2>(fraction, exponent) + 1;
  return scaled<1>(fraction, exponent - 1) * 2 + 1;
}

inline Floats tanh(Floats x) {
  const Floats size = at_most(magnitude(x), 10);
  const Floats square = size * size;
  const Floats curve = polynomial(square, -0.333332837F, 0.133314908F, -0.0537434965F,
                                  0.0206505861F, -0.0057170447F);
  const Floats far = 1 - 2 / (moderate_exp(size + size) + 1);
  return with_sign_of(x, size < 0.625F ? curve * square * size + size : far);
}

inline Floats erf(Floats x) {
  const Floats size = at_most(magnitude(x), 4);
  const Floats curve = polynomial(size * size, 0.128379151F, -0.376125574F, 0.112825245F,
                                  -0.0267939549F, 0.00503587211F, -0.000622242282F);
  const Floats log_of_rest =
      polynomial(size - 0.875F, -1.5328244F, -2.43021894F, -0.826553881F, -0.0468347631F,
                 0.0111930398F, -0.0020325135F, 0.000199901304F);
  return with_sign_of(x, size < 0.875F ? curve * size + size : 1 - moderate_exp(log_of_rest));
}

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
