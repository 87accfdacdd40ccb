#pragma once

// Resizing in which the number of pixels that make one grows with the factor of reduction.

#include <cmath>
#include <numbers>

#include "aten_ops/rules/resampling.h"
#include "aten_ops/rules/special.h"

namespace torch_ort::aten_ops {

// Both have a row for each output position. A source that is out of range has the weight 0.
struct Footprints {
  Value sources;
  Value weights;
};

using FootprintsOf = std::function<Footprints(const ResampledAxis&)>;

inline Footprints footprints_along(Value x, int64_t axis, const Dim& input, const Dim& output,
                                   const FootprintsOf& footprints_of) {
  const DType real = compute_type(x.dtype());
  const Footprints found =
      footprints_of({unsqueeze(iota(x.builder(), output), 1), input, output, 3 - axis, real});
  const Value weights = cast(found.weights, real);
  return {within(found.sources, input), axis == 2 ? unsqueeze(weights, 2) : weights};
}

// A pixel that has no share in a result must not make it NaN.
inline Value weighted(Value pixels, Value weights) {
  return where(weights == 0, 0, pixels * weights);
}

inline Value filter_image(const Call& call, Value x, const FootprintsOf& footprints_of) {
  for (const int64_t axis : {3, 2}) {
    Shape shape = x.shape();
    const Dim& output = shape[axis] = call.result().shape[axis];
    const Footprints each = footprints_along(x, axis, x.size(axis), output, footprints_of);
    const Value shares = weighted(gather(widen(x), each.sources, axis), each.weights);
    x = reshape(sum(shares, {axis + 1}), shape);
  }
  return x;
}

inline Value filter_image_backward(const Call& call, Value grad,
                                   const FootprintsOf& footprints_of) {
  for (const int64_t axis : {2, 3}) {
    TensorType type = grad.type();
    const Dim& input = type.shape[axis] = call.result().shape[axis];
    const Footprints each = footprints_along(grad, axis, input, grad.size(axis), footprints_of);
    Shape in_a_row = grad.shape();
    in_a_row[axis] = each.sources.numel();
    grad = scatter_add(full(call.builder(), type, 0), along_axis(flatten(each.sources), axis, 4),
                       reshape(weighted(unsqueeze(grad, axis + 1), each.weights), in_a_row), axis);
  }
  return grad;
}

// The positions from `first` on, for a footprint that is `steps` of the output's pixels wide.
inline Value positions_from(Value first, const ResampledAxis& axis, const Scales& scales,
                            int64_t steps) {
  Dim longest_step = divide_up(axis.input, axis.output);
  if (const double scale = scales[axis.from_end].value_or(0); scale > 0) {
    longest_step = max(longest_step, static_cast<int64_t>(std::ceil(1 / scale)));
  }
  return cast(first, DType::Int64) +
         iota(first.builder(), min(longest_step * steps + 1, axis.input));
}

inline FootprintsOf lanczos(const Scales& scales) {
  constexpr int64_t kLobes = 3;
  return [=](const ResampledAxis& axis) -> Footprints {
    const Value real = cast(axis.positions, axis.real);
    const Value step = spacing(axis, scales, axis.real);
    const Value width = maximum(step, 1);
    const Value center = step * (real + 0.5);
    const Value sources =
        positions_from(maximum(center - kLobes * width + 0.5, 0), axis, scales, 2 * kLobes);
    const Value distance = (cast(sources, axis.real) - center + 0.5) / width;
    const Value counts = (abs(distance) < kLobes) & (sources < size_like(sources, axis.input));
    const Value angle = std::numbers::pi * distance;
    const Value weights = where(counts, sine_ratio(angle) * sine_ratio(angle / kLobes), 0);
    const Value total = sum(weights, {1});
    return {sources, weights / where(total == 0, 1, total)};
  };
}

// As in PyTorch, an axis that keeps its size is copied whatever its scale, though not its gradient.
inline Value resize_by_lanczos(const Call& call, Value x, const Scales& scales) {
  return filter_image(call, x, [&](const ResampledAxis& axis) -> Footprints {
    if (axis.input != axis.output) return lanczos(scales)(axis);
    return {axis.positions, full(x.builder(), axis.positions.type(), 1)};
  });
}

// How many output pixels there are to an input pixel.
inline Value growth(const ResampledAxis& axis, const Scales& scales) {
  Builder& g = axis.positions.builder();
  const double scale = scales[axis.from_end].value_or(0);
  return scale > 0
             ? g.constant(DType::Float64, scale)
             : cast(g.size(axis.output), DType::Float64) / cast(g.size(axis.input), DType::Float64);
}

inline Footprints covered_areas(const ResampledAxis& axis, const Scales& scales) {
  constexpr double kSmallestShare = 1e-3;
  const Value step = 1 / growth(axis, scales);
  const Value begin = cast(axis.positions, DType::Float64) * step;
  const Value end = minimum(begin + step, size_like(begin, axis.input));
  const Value sources = positions_from(begin, axis, scales, 1);
  const Value edge = cast(sources, DType::Float64);
  const Value share = minimum(edge + 1, end) - maximum(edge, begin);
  return {sources, cast(where(share > kSmallestShare, share / (end - begin), 0), DType::Float32)};
}

inline Footprints two_areas(const ResampledAxis& axis, const Scales& scales) {
  const Value factor = growth(axis, scales);
  const Value real = cast(axis.positions, DType::Float64);
  const Value first = floor(real * (1 / factor));
  const Value beyond = cast(real + 1 - (first + 1) * factor, DType::Float32);
  const Value has_next = (beyond > 0) & (first < size_like(first, axis.input - 1));
  const Value share = where(has_next, beyond - floor(beyond), 0);
  const Value offset = iota(real.builder(), 2);
  return {cast(first, DType::Int64) + offset, where(offset == 0, 1 - share, share)};
}

// OpenCV's INTER_AREA, which blends only two pixels on each axis if either axis grows. Its
// weights have the precision of float32.
inline Value resize_by_area(const Call& call, Value x, const Scales& scales) {
  if (x.shape() == call.result().shape) return x;
  const auto grows = [&](int64_t axis) {
    const double scale = scales[3 - axis].value_or(0);
    return scale > 0 ? scale > 1 : x.size(axis) < call.result().shape[axis];
  };
  const auto footprints = grows(2) || grows(3) ? two_areas : covered_areas;
  return filter_image(call, x, [&](const ResampledAxis& axis) { return footprints(axis, scales); });
}

}  // namespace torch_ort::aten_ops
