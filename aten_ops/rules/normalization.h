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
  // The saved statistics are empty on the CPU, and these on CUDA. The running ones do not change.
  results.insert(results.end(),
                 {operands[3], 1 / sqrt(operands[4] + eps), operands[3], operands[4]});
  results.erase(results.begin() + std::ssize(call.results()), results.end());
  return results;
}

// The gradient of (x - mean) * rstd, given that of the result, when the statistics depend on x.
inline Value standardization_backward(Value grad, Value standard, Value rstd, const Ints& axes) {
  return rstd * (grad - mean(grad, axes) - standard * mean(grad * standard, axes));
}

inline Values layer_norm_backward(Value grad_output, Value input, const Shape& normalized,
                                  Value mean, Value rstd, const std::optional<Value>& weight) {
  const Value grad = widen(grad_output);
  const Value standard = (widen(input) - widen(mean)) * widen(rstd);
  const Value scaled = weight ? grad * widen(*weight) : grad;
  const int64_t axis = input.rank() - std::ssize(normalized);
  const auto over_rows = [&](Value x) { return reshape(sum(x, axis_range(0, axis)), normalized); };
  return {standardization_backward(scaled, standard, widen(rstd), axis_range(axis, input.rank())),
          over_rows(grad * standard), over_rows(grad)};
}

inline Value per_channel(const std::optional<Value>& given, Value x, int64_t absent) {
  return given ? along_axis(cast(*given, x.dtype()), 1, x.rank())
               : x.builder().constant(x.dtype(), absent);
}

// The results after the third are the new running statistics.
inline Values batch_norm(const Call& call, Value input, const std::optional<Value>& weight,
                         const std::optional<Value>& bias, const std::optional<Value>& running_mean,
                         const std::optional<Value>& running_variance, bool training,
                         Value momentum, double eps) {
  if (!training)
    return batch_norm_inference(call, input, weight, bias, running_mean, running_variance, eps);
  const Value x = widen(input);
  const Ints axes = all_but_channels(x);
  const auto [mean, variance] = moments(x, axes);
  const Value rstd = 1 / sqrt(variance + eps);
  const Value y = (x - mean) * rstd * per_channel(weight, x, 1) + per_channel(bias, x, 0);
  Values results{y, flatten(mean), flatten(rstd)};
  if (running_mean && running_variance) {
    const Value rate = cast(momentum, x.dtype());
    const Value count = size_like(x, product(permuted(x.shape(), axes)));
    results.push_back(rate * flatten(mean) + (1 - rate) * widen(*running_mean));
    results.push_back(rate * flatten(variance * (count / (count - 1))) +
                      (1 - rate) * widen(*running_variance));
  }
  return results;
}

// Adds the empty tensor in which cuDNN would keep its state.
inline Values with_reserve(Values results) {
  results.insert(results.begin() + 3, results[0].builder().constant(DType::UInt8, 0));
  return results;
}

struct BatchStatistics {
  std::optional<Value> running_mean;
  std::optional<Value> running_variance;
  std::optional<Value> mean;
  std::optional<Value> rstd;
};

inline Values batch_norm_backward(Value grad_output, Value input,
                                  const std::optional<Value>& weight,
                                  const BatchStatistics& statistics, bool training, double eps) {
  const Value x = widen(input);
  const Value grad = widen(grad_output);
  const Ints axes = all_but_channels(x);
  const Value mean = per_channel(training ? statistics.mean : statistics.running_mean, x, 0);
  const Value rstd = training ? per_channel(statistics.rstd, x, 1)
                              : 1 / sqrt(per_channel(statistics.running_variance, x, 1) + eps);
  const Value standard = (x - mean) * rstd;
  const Value gain = rstd * per_channel(weight, x, 1);
  return {training ? standardization_backward(grad, standard, gain, axes) : grad * gain,
          flatten(sum(grad * standard, axes)), flatten(sum(grad, axes))};
}

// A group norm sees its input as (batch, channels, positions), and reduces each channel by itself
// first. The large kernels then know nothing of groups, and suit channels-last as well.
struct Groups {
  Value by_channel(Value x, const Dim& positions) const {
    return reshape(widen(x), {batch, channels, positions});
  }
  Value by_group(Value per_channel) const {
    return reshape(per_channel, {batch, count, channels / count});
  }
  Value mean_of(Value per_channel) const { return mean(by_group(per_channel), {2}); }
  Value to_channels(Value per_group) const {
    const Value column = reshape(widen(per_group), {batch, count, 1});
    return reshape(expand(column, {batch, count, channels / count}), {batch, channels, 1});
  }

  Dim batch;
  Dim channels;
  int64_t count;
};

inline Values group_norm(Value input, const std::optional<Value>& weight,
                         const std::optional<Value>& bias, const Dim& positions, int64_t count,
                         double eps) {
  const Groups groups{input.size(0), input.size(1), count};
  const Value x = groups.by_channel(input, positions);
  const auto [means, variances] = moments(x, {2});
  const auto [mean, between] = moments(groups.by_group(means), {2});
  const Value centers = groups.to_channels(mean);
  const Value rstd = 1 / sqrt(groups.mean_of(variances) + between + eps);
  const Value gain = groups.to_channels(rstd) * per_channel(weight, x, 1);
  const Shape saved{x.size(0), count};
  return {reshape((x - centers) * gain + per_channel(bias, x, 0), input.shape()),
          reshape(mean, saved), reshape(rstd, saved)};
}

inline Values group_norm_backward(Value grad_output, Value input, Value mean, Value rstd,
                                  const std::optional<Value>& weight, const Dim& positions,
                                  int64_t count) {
  const Groups groups{input.size(0), input.size(1), count};
  const Value grad = groups.by_channel(grad_output, positions);
  const Value scale = groups.to_channels(rstd);
  const Value standard = (groups.by_channel(input, positions) - groups.to_channels(mean)) * scale;
  const Value gain = scale * per_channel(weight, grad, 1);
  const Value to_bias = sum(grad, {2});
  const Value to_weight = sum(grad * standard, {2});
  const auto shared = [&](Value sums) {
    return groups.to_channels(groups.mean_of(sums * gain) / size_like(grad, positions));
  };
  return {reshape(grad * gain - shared(to_bias) - standard * shared(to_weight), input.shape()),
          flatten(sum(to_weight, {0})), flatten(sum(to_bias, {0}))};
}

inline Ints all_but(Value x, int64_t axis) {
  Ints axes = axis_range(0, x.rank());
  axes.erase(axes.begin() + axis);
  return axes;
}

inline Values weight_norm(Value direction, Value length, int64_t axis) {
  const Value v = widen(direction);
  const Value norm = sqrt(sum(v * v, all_but(v, axis)));
  return {v * (widen(length) / norm), norm};
}

inline Values weight_norm_backward(Value grad_output, Value direction, Value length, Value norm,
                                   int64_t axis) {
  const Value grad = widen(grad_output);
  const Value v = widen(direction);
  const Value to_length = sum(grad * v, all_but(v, axis)) / widen(norm);
  return {(grad - v * (to_length / widen(norm))) * (widen(length) / widen(norm)), to_length};
}

}  // namespace torch_ort::aten_ops
