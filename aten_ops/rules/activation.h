#pragma once

#include <numbers>

#include "aten_ops/rules/pointwise.h"

namespace torch_ort::aten_ops {

inline Value sigmoid(Value x) { return 1 / (1 + exp(-x)); }

inline Value hard_sigmoid(Value x) { return minimum(maximum(x + 3, 0), 6) / 6; }

inline Value silu_slope(Value x) {
  const Value gate = sigmoid(x);
  return gate * (1 + x * (1 - gate));
}

inline Value gelu(Value x, const std::string& approximate) {
  return x.builder().add(Op::Gelu, {x}, x.type(), {{"approximate", approximate}});
}

inline Value gelu_slope(Value x, const std::string& approximate) {
  using std::numbers::inv_sqrtpi;
  using std::numbers::sqrt2;
  if (approximate == "none") {
    return 0.5 * (1 + erf(x * (1 / sqrt2))) + x * exp(-0.5 * x * x) * (inv_sqrtpi / sqrt2);
  }
  constexpr double kScale = sqrt2 * inv_sqrtpi;
  constexpr double kCubic = 0.044715;
  const Value gate = tanh(kScale * (x + kCubic * x * x * x));
  return 0.5 * (1 + gate) + 0.5 * x * (1 - gate * gate) * (kScale * (1 + 3 * kCubic * x * x));
}

// softplus(x) = log(1 + exp(beta * x)) / beta, and x itself where that would overflow.
inline Value softplus(Value x, Value beta, Value threshold) {
  const Value scaled = x * beta;
  return where(scaled > threshold, x, log1p(exp(scaled)) / beta);
}

inline Value elu_backward(Value grad, Value alpha, Value scale, Value input_scale, bool is_result,
                          Value x) {
  const Value negative = is_result ? x + alpha * scale : alpha * scale * exp(x * input_scale);
  return grad * where(x <= 0, input_scale * negative, scale);
}

inline Value log_sigmoid(Value x) { return minimum(x, 0) - log1p(exp(-abs(x))); }

inline Value mish_slope(Value x) {
  const Value gate = tanh(log1p(exp(x)));
  return gate + x * sigmoid(x) * (1 - gate * gate);
}

inline Value half_along(Value x, int64_t dim, int64_t which) {
  const int64_t axis = wrap_axis(dim, x.rank());
  return narrow(widen(x), axis, x.size(axis) / 2 * which, x.size(axis) / 2);
}

inline Value glu(Value x, int64_t dim) {
  return half_along(x, dim, 0) * sigmoid(half_along(x, dim, 1));
}

inline Value glu_backward(Value grad, Value x, int64_t dim) {
  const Value gate = sigmoid(half_along(x, dim, 1));
  const Value passed = widen(grad) * gate;
  return concat({passed, passed * (1 - gate) * half_along(x, dim, 0)}, wrap_axis(dim, x.rank()));
}

}  // namespace torch_ort::aten_ops
