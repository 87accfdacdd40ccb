#pragma once

#include <cmath>

#include "aten_ops/kernel_choice.h"
#include "runtime/graph/simplify.h"

namespace torch_ort::aten_ops {

struct Division {
  Value quotient;  // rounded toward zero
  Value remainder;
  Value divisor;
};

// Hardware traps on a divisor of 0, and on the lowest integer divided by -1.
inline Division divide_integers(const Call& call, Value a, Value b) {
  const Value divisor = guard(b != 0, b, 1, call.check(Check::Kind::Runtime, "ZeroDivisionError"));
  Value quotient = a / divisor;
  if (a.dtype() != DType::UInt8) {
    const Value negate = divisor == -1;
    quotient = where(negate, -a, a / where(negate, 1, divisor));
  }
  return {quotient, a - quotient * divisor, divisor};
}

// Whether rounding toward zero left a remainder of the wrong sign for floor division.
inline Value signs_disagree(Value remainder, Value divisor) {
  return (remainder != 0) & ((remainder < 0) ^ (divisor < 0));
}

inline Value truncate(Value x) {
  return is_floating(x.dtype()) ? where(x < 0, ceil(x), floor(x)) : x;
}

inline Value floor_divide(const Call& call, Value a, Value b) {
  if (!is_floating(a.dtype())) {
    const auto [quotient, remainder, divisor] = divide_integers(call, a, b);
    return quotient - cast(signs_disagree(remainder, divisor), a.dtype());
  }
  // As in Python: floor(a / b) is off by one when the division rounds up to an integer.
  const Value remainder = fmod(a, b);
  const Value nearly = (a - remainder) / b - cast(signs_disagree(remainder, b), a.dtype());
  const Value rounded = where(nearly - floor(nearly) > 0.5, floor(nearly) + 1, floor(nearly));
  return where(b == 0, a / b, where(nearly == 0, a / b * 0, rounded));
}

inline Value divide(const Call& call, Value a, Value b, const std::optional<std::string>& mode) {
  if (!mode) return a / b;
  if (*mode == "floor") return floor_divide(call, a, b);
  if (!is_floating(a.dtype())) return divide_integers(call, a, b).quotient;
  // PyTorch rounds the quotient to a half type first, unless the divisor is a single number.
  if (b.numel().is_number() && b.numel() == 1) return truncate(a / b);
  return truncate(widen(cast(a / b, call.common_dtype())));
}

inline Value truncated_remainder(const Call& call, Value a, Value b) {
  return is_floating(a.dtype()) ? fmod(a, b) : divide_integers(call, a, b).remainder;
}

inline Value floored_remainder(const Call& call, Value a, Value b) {
  const Value remainder = truncated_remainder(call, a, b);
  return where(signs_disagree(remainder, b), remainder + b, remainder);
}

// PyTorch computes these exponents without pow(), which differs at -0.0 and -infinity.
inline Value power(Value x, Value exponent) {
  const auto is = [&](double number) { return is_constant(exponent, number); };
  if (is(1)) return x;
  if (is(2)) return x * x;
  if (is(3)) return x * x * x;
  if (is(0.5)) return sqrt(x);
  if (is(-0.5)) return 1 / sqrt(x);
  if (is(-1)) return 1 / x;
  if (is(-2)) return 1 / (x * x);
  return pow(x, exponent);
}

inline Value clamp(Value x, std::optional<Value> low, std::optional<Value> high) {
  if (low) x = maximum(x, *low);
  return high ? minimum(x, *high) : x;
}

// Starts from the nearer end, so that weights of 0 and 1 are exact.
inline Value interpolate(Value start, Value end, Value weight) {
  const Value near_start = abs(weight) < 0.5;
  return where(near_start, start, end) + where(near_start, weight, weight - 1) * (end - start);
}

// These two keep their digits near 0, by dividing out the rounding error of the value near 1.
inline Value log1p(Value x) {
  const Value near = 1 + x;
  return where((near == 1) | (near == kInfinity), x, log(near) * (x / (near - 1)));
}

inline Value expm1(Value x) {
  const Value near = exp(x);
  return where(near == 1, x, where(abs(x) > 1, near - 1, (near - 1) * (x / log(near))));
}

inline Value truth(Value x) { return cast(x, DType::Bool); }

// Applies a rounding op, which leaves integers as they are.
inline Value to_integer(Op op, Value x) { return is_floating(x.dtype()) ? apply(op, {x}) : x; }

inline Value round_to(Value x, int64_t decimals) {
  const double unit = std::pow(10.0, std::abs(decimals));
  return decimals < 0 ? round(x / unit) * unit : round(x * unit) / unit;
}

inline double greatest_finite(DType dtype) {
  if (is_half(dtype)) return dtype == DType::Float16 ? 65504 : 0x1.FEp127;
  return dtype == DType::Float32 ? std::numeric_limits<float>::max()
                                 : std::numeric_limits<double>::max();
}

inline Value nan_to_num(Value x, std::optional<double> nan, std::optional<double> above,
                        std::optional<double> below) {
  if (!is_floating(x.dtype())) return x;
  const double limit = greatest_finite(x.dtype());
  const Value bounded = where(x == kInfinity, above.value_or(limit),
                              where(x == -kInfinity, below.value_or(-limit), x));
  return where(is_nan(x), nan.value_or(0), bounded);
}

inline Value is_infinite(Value x) {
  return is_floating(x.dtype()) ? abs(widen(x)) == kInfinity : x.builder().constant(DType::Bool, 0);
}

// True for -0.0 too, but for no NaN, whose sign ONNX cannot read.
inline Value is_negative(Value x) { return (x < 0) | (1 / x < 0); }

// Only PyTorch's kernel reads the sign of a NaN.
inline Value sign_bit(const Call& call, Value x) {
  if (!is_floating(x.dtype())) return cast(x, DType::Int64) < 0;
  return kernel_or_rule(
      call, KernelOn::Both, "aten::signbit", {x}, {{DType::Bool, x.shape()}},
      [](Call& inner) { return Values{is_negative(widen(inner.get<Value>(0)))}; })[0];
}

// A product, because ONNX Runtime's Where loses the sign of a zero.
inline Value with_sign_of(Value x, Value sign) {
  return abs(x) * (1 - 2 * cast(is_negative(sign), x.dtype()));
}

inline Value copy_sign(const Call& call, Value x, Value sign) {
  return kernel_or_rule(call, KernelOn::Both, "aten::copysign.Tensor", {x, sign},
                        {{x.dtype(), call.result().shape}}, [](Call& inner) {
                          return Values{with_sign_of(inner.get<Value>(0), inner.get<Value>(1))};
                        })[0];
}

// With a whole exponent, the power alone may be out of range where the product is not. So it is
// taken in float64, and for a float64, which spans 2,098 powers of 2, in three factors.
inline Value ldexp(const Call& call, Value x, Value exponent) {
  const DType real = compute_type(call.result().dtype);
  if (is_floating(exponent.dtype()))
    return cast(x, real) * cast(cast(pow(2, widen(exponent)), exponent.dtype()), real);
  if (!is_floating(x.dtype())) return cast(x, real) * pow(2, cast(exponent, real));
  const Value whole = cast(exponent, DType::Float64);
  if (real != DType::Float64)
    return cast(x, DType::Float64) * pow(2, minimum(maximum(whole, -400), 400));
  const Value bounded = minimum(maximum(whole, -2100), 2100);
  const Value third = truncate(bounded / 3);
  const Value factor = pow(2, third);
  return x * factor * factor * pow(2, bounded - 2 * third);
}

// 2 to the power of `count`, or of minus `count`, which is taken modulo the width of its type.
inline Value shift_factor(Value count, DType dtype, bool is_inverse) {
  Value factor = count.builder().constant(dtype, 1);
  for (int64_t bit = 1; bit < 8 * info(count.dtype()).bytes; bit *= 2) {
    const int64_t power = int64_t{1} << bit;
    const Number step = is_inverse ? Number(1 / static_cast<double>(power)) : power;
    factor = where((count & bit) != 0, factor * step, factor);
  }
  return factor;
}

// ONNX shifts only unsigned types, so this multiplies or divides. A count that is negative, or is
// the width or more, shifts everything out.
inline Value shift_by_factor(Value x, Value count, bool left) {
  const DType dtype = x.dtype();
  const int64_t width = 8 * info(dtype).bytes;
  const Value outside = (count < 0) | (count >= width);
  if (left) return x * where(outside, 0, shift_factor(count, dtype, false));
  if (dtype == DType::Int64) {
    const Value factor = shift_factor(count, dtype, false);
    return where(outside | (count == width - 1), -cast(x < 0, dtype), (x & -factor) / factor);
  }
  // A floating type holds a narrower integer exactly, and is faster to scale than that is to
  // divide.
  const DType real = dtype == DType::Int32 ? DType::Float64 : DType::Float32;
  return cast(floor(cast(x, real) * where(outside, 0x1p-32, shift_factor(count, real, true))),
              dtype);
}

// A factor takes an op for each bit of the count, which pays only if many elements share it.
inline Value shift(const Call& call, Value x, Value count, bool left) {
  if (count.rank() == 0 || count.shape() != call.result().shape)
    return shift_by_factor(x, count, left);
  const Rule to_left = [](Call& inner) {
    return Values{shift_by_factor(inner.get<Value>(0), inner.get<Value>(1), true)};
  };
  const Rule to_right = [](Call& inner) {
    return Values{shift_by_factor(inner.get<Value>(0), inner.get<Value>(1), false)};
  };
  return kernel_or_rule(
      call, KernelOn::Cpu,
      left ? "aten::bitwise_left_shift.Tensor" : "aten::bitwise_right_shift.Tensor", {x, count},
      {{x.dtype(), count.shape()}}, left ? to_left : to_right)[0];
}

}  // namespace torch_ort::aten_ops
