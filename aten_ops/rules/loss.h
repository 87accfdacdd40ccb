#pragma once

#include "aten_ops/rules/indexing.h"
#include "aten_ops/rules/pointwise.h"

namespace torch_ort::aten_ops {

// at::Reduction
inline constexpr int64_t kNoReduction = 0;
inline constexpr int64_t kMeanReduction = 1;

inline Value sum_all(Value x) { return reshape(sum(x, axis_range(0, x.rank())), {}); }

inline Value reduce_loss(Value losses, int64_t reduction) {
  if (reduction == kNoReduction) return losses;
  const Value total = sum_all(losses);
  return reduction == kMeanReduction ? total / size_like(total, losses.numel()) : total;
}

// The gradient of the input, from the slope of each element's loss.
inline Value loss_gradient(Value grad, Value slopes, int64_t reduction) {
  return grad * (reduction == kMeanReduction ? slopes / size_like(slopes, slopes.numel()) : slopes);
}

inline Value smooth_l1(Value error, double beta) {
  return where(abs(error) < beta, 0.5 * error * error / beta, abs(error) - 0.5 * beta);
}

inline Value smooth_l1_slope(Value error, double beta) {
  return where(error <= -beta, -1, where(error >= beta, 1, error / beta));
}

inline Value huber(Value error, double delta) {
  return where(abs(error) < delta, 0.5 * error * error, delta * (abs(error) - 0.5 * delta));
}

inline Value weighted(Value x, const std::optional<Value>& weight) {
  return weight ? x * *weight : x;
}

// As in PyTorch, the logarithms stop at -100.
inline Value binary_cross_entropy(const Call& call, Value input, Value target) {
  const auto probability = [&](Value x, std::string_view problem) {
    return guard((x >= 0) & (x <= 1), x, 0.5, call.check(Check::Kind::Runtime, problem));
  };
  const Value p = probability(input, "all elements of input should be between 0 and 1");
  const Value q = probability(target, "all elements of target should be between 0 and 1");
  return (q - 1) * maximum(log1p(-p), -100) - q * maximum(log(p), -100);
}

// The classes that a classification loss picks, with a class axis of size 1.
struct Targets {
  Targets(const Call& call, Value input, Value target, const std::optional<Value>& class_weights,
          const Dim& ignore_index)
      : axis(input.rank() > 1 ? 1 : 0),
        classes(cast(target, DType::Int64)),
        ignored(classes),
        weights(classes) {
    Shape shape = input.shape();
    shape[axis] = 1;
    classes = reshape(classes, shape);
    ignored = classes == call.builder().size(ignore_index);
    classes = checked_index(where(ignored, 0, classes), input.size(axis),
                            call.check(Check::Kind::Index, "Target is out of bounds"));
    weights = class_weights ? where(ignored, 0, widen(gather(*class_weights, classes, 0)))
                            : cast(~ignored, compute_type(input.dtype()));
  }

  int64_t axis;
  Value classes;
  Value ignored;
  Value weights;  // 0 where ignored
};

inline Values nll_loss(const Call& call, Value input, const Targets& targets, int64_t reduction) {
  const Value picked = widen(gather_elements(input, targets.classes, targets.axis));
  const Value losses = where(targets.ignored, 0, -picked * targets.weights);
  const Value total_weight = sum_all(targets.weights);
  if (reduction == kNoReduction) {
    const Value unused = call.builder().constant(input.dtype(), 0);
    return {reshape(losses, call.result().shape), input.rank() == 1 ? total_weight : unused};
  }
  const Value total = sum_all(losses);
  return {reduction == kMeanReduction ? total / total_weight : total, total_weight};
}

inline Value nll_loss_backward(Value grad, Value input, const Targets& targets, int64_t reduction,
                               Value total_weight) {
  Value scale = reshape(widen(grad), reduction == kNoReduction ? targets.classes.shape() : Shape{});
  if (reduction == kMeanReduction) scale = scale / reshape(widen(total_weight), {});
  const Value picked = where(targets.ignored, -1, targets.classes);
  return where(coordinates(grad.builder(), input.shape(), targets.axis) == picked,
               -scale * targets.weights, 0);
}

inline Value multi_margin_loss(const Call& call, Value input, Value target, Value exponent,
                               Value margin, const std::optional<Value>& weight,
                               int64_t reduction) {
  const Value x = as_rows(at_least_1d(widen(input)), 1);
  const Value classes = checked_index(reshape(target, {x.size(0), 1}), x.size(1),
                                      call.check(Check::Kind::Runtime, "target out of range"));
  const Value shortfall = cast(margin, x.dtype()) - gather_elements(x, classes, 1) + x;
  const Value counts = (shortfall > 0) & (iota(call.builder(), x.size(1)) != classes);
  Value losses = mean(where(counts, power(shortfall, cast(exponent, x.dtype())), 0), {1});
  if (weight) losses = losses * widen(gather(flatten(*weight), classes, 0));
  return reshape(reduce_loss(losses, reduction), call.result().shape);
}

}  // namespace torch_ort::aten_ops
