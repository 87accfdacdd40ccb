#pragma once

#include "aten_ops/rule.h"
#include "runtime/graph/functions.h"

namespace torch_ort::aten_ops {

// An optional weight or bias, with `absent` in every element if there is none.
inline Value parameter_or(const std::optional<Value>& given, Value x, const Shape& shape,
                          int64_t absent) {
  return given ? cast(*given, x.dtype()) : full(x.builder(), {x.dtype(), shape}, absent);
}

// The statistics are computed apart, and vanish from the graph unless backward needs them.
inline Values layer_norm(Value input, const Shape& normalized, const std::optional<Value>& weight,
                         const std::optional<Value>& bias, double eps) {
  const Value x = widen(input);
  const int64_t axis = x.rank() - std::ssize(normalized);
  Values operands{x, parameter_or(weight, x, normalized, 1)};
  if (bias) operands.push_back(cast(*bias, x.dtype()));
  const auto [mean, variance] = moments(x, axis_range(axis, x.rank()));
  const Attributes attributes{{"axis", axis}, {"epsilon", eps}};
  return {x.builder().add(Op::LayerNormalization, operands, x.type(), attributes), mean,
          1 / sqrt(variance + eps)};
}

inline Values batch_norm_inference(const Call& call, Value input,
                                   const std::optional<Value>& weight,
                                   const std::optional<Value>& bias,
                                   const std::optional<Value>& mean,
                                   const std::optional<Value>& variance, double eps) {
  const Value x = widen(input);
  const Shape channels{x.size(1)};
  const Values operands{x, parameter_or(weight, x, channels, 1), parameter_or(bias, x, channels, 0),
                        parameter_or(mean, x, channels, 0), parameter_or(variance, x, channels, 1)};
  Values results{x.builder().add(Op::BatchNormalization, operands, x.type(), {{"epsilon", eps}})};
  // The saved statistics are empty on the CPU, and these on CUDA.
  for (const Value saved : {operands[3], 1 / sqrt(operands[4] + eps)}) {
    const TensorType& type = call.result(results.size());
    results.push_back(type.shape == Shape{0} ? full(x.builder(), type, 0) : saved);
  }
  return results;
}

}  // namespace torch_ort::aten_ops
