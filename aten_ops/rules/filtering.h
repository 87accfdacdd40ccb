#pragma once

// Resizing in which the number of pixels that make one grows with the factor of reduction.

#include <cmath>
#include <numbers>

#include "aten_ops/rules/resampling.h"
#include "aten_ops/rules/special.h"
#include "runtime/graph/size_queries.h"

namespace torch_ort::aten_ops {

// Both have a row for each output position. A source that is out of range has the weight 0.
struct Footprints {
  Value sources;
  Value weights;
};

using FootprintsOf = std::function<Footprints(const ResampledAxis&)>;

inline Footprints footprints_along(Value x, int64_t axis, const Dim& input, const Dim& output,
                                   const FootprintsOf& footprints_of) {
  const DType real = is_floating(x.dtype()) ? compute_type(x.dtype()) : DType::Float64;
  const Footprints found =
      footprints_of({unsqueeze(iota(x.builder(), output), 1), input, output, 3 - axis, real});
  const Value weights = cast(found.weights, real);
  return {within(found.sources, input), axis == 2 ? unsqueeze(weights, 2) : weights};
}

// A pixel that has no share in a result must not make it NaN.
inline Value weighted(Value pixels, Value weights) {
  return where(weights == 0, 0, pixels * weights);
}

// A few taps are added one by one, which spares a short reduction.
inline Value sum_footprints(Value x, const Footprints& each, int64_t axis, DType real,
                            bool is_finite) {
  constexpr int64_t kMostUnrolled = 8;
  const Dim& taps = each.sources.size(1);
  Shape shape = x.shape();
  shape[axis] = each.sources.size(0);
  const auto terms = [&](Value sources, Value weights) {
    const Value pixels = cast(gather(x, sources, axis), real);
    return is_finite ? pixels * weights : weighted(pixels, weights);
  };
  if (!taps.is_number() || taps.number() > kMostUnrolled)
    return reshape(sum(terms(each.sources, each.weights), {axis + 1}), shape);
  std::optional<Value> total;
  for (int64_t tap = 0; tap < taps.number(); ++tap) {
    const Value term = terms(flatten(narrow(each.sources, 1, tap, 1)),
                             along_axis(flatten(narrow(each.weights, 1, tap, 1)), axis, 4));
    total = total ? term + *total : term;
  }
  return total.value();
}

// PyTorch filters bytes in fixed point, with as many fractional bits as let each weight fit 16
// bits.
inline Value filter_bytes(Value x, const Footprints& each, int64_t axis) {
  const Value greatest = reduce(Op::ReduceMax, flatten(each.weights), {0});
  const Value unit = pow(2, minimum(ceil(log(32767.5 / greatest) * std::numbers::log2e) - 1, 22));
  const Value whole = odd(each.weights, floor(abs(each.weights) * unit + 0.5));
  const Value total = sum_footprints(x, {each.sources, whole / unit}, axis, DType::Float64, true);
  return cast(minimum(maximum(floor(total + 0.5), 0), 255), DType::UInt8);
}

inline bool comes_from_bytes(Value x) {
  while (kind_of(x.node().op) == OpKind::View || x.node().op == Op::Cast) x = x.input(0);
  return x.dtype() == DType::UInt8;
}

// Blending whole rows is the cheaper pass, so it comes first. Bytes are rounded after each pass,
// and must keep PyTorch's order.
inline Value filter_image(const Call& call, Value x, const FootprintsOf& footprints_of) {
  const bool has_bytes = x.dtype() == DType::UInt8;
  const bool was_cast = comes_from_bytes(x);
  for (const int64_t axis : has_bytes ? Ints{3, 2} : Ints{2, 3}) {
    const Footprints each =
        footprints_along(x, axis, x.size(axis), call.result().shape[axis], footprints_of);
    x = has_bytes ? filter_bytes(x, each, axis)
                  : sum_footprints(x, each, axis, compute_type(x.dtype()), was_cast);
  }
  return x;
}

inline Value filter_image_backward(const Call& call, Value grad,
                                   const FootprintsOf& footprints_of) {
  grad = widen(grad);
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
                            int64_t steps, bool align_corners = false) {
  Dim longest =
      divide_up(axis.input * steps, align_corners ? max(axis.output - 1, 1) : axis.output);
  if (const double scale = scales[axis.from_end].value_or(0); scale > 0 && !align_corners) {
    longest = static_cast<int64_t>(std::ceil(static_cast<double>(steps) / scale));
  }
  return cast(first, DType::Int64) +
         iota(first.builder(), min(max(longest, steps) + 1, axis.input));
}

// A weight for each distance under `radius`. The filter widens by the factor of a reduction.
struct Filter {
  Footprints operator()(const ResampledAxis& axis) const {
    const Value real = cast(axis.positions, axis.real);
    const Value step = align_corners ? size_like(real, (axis.input - 1) * min(axis.output - 1, 1)) /
                                           size_like(real, max(axis.output - 1, 1))
                                     : spacing(axis, scales, axis.real);
    const Value width = maximum(step, 1);
    const Value center = step * (real + 0.5);
    const Value sources = positions_from(maximum(center - radius * width + 0.5, 0), axis, scales,
                                         2 * radius, align_corners);
    const Value distance = abs(cast(sources, axis.real) - center + 0.5) / width;
    const Value counts = (distance < radius) & (sources < size_like(sources, axis.input));
    const Value weights = where(counts, weight_at(distance), 0);
    const Value total = sum(weights, {1});
    return {sources, weights / where(total == 0, 1, total)};
  }

  int64_t radius;
  Value (*weight_at)(Value distance);
  Scales scales;
  bool align_corners = false;
};

inline Filter triangle(const Scales& scales, bool align_corners) {
  return {1, [](Value d) { return 1 - d; }, scales, align_corners};
}

// Keys's kernel with a slope of -0.5, as in Pillow.
inline Filter keys_cubic(const Scales& scales, bool align_corners) {
  const auto weight_at = [](Value d) {
    return where(d < 1, (1.5 * d - 2.5) * d * d + 1, ((2.5 - 0.5 * d) * d - 4) * d + 2);
  };
  return {2, weight_at, scales, align_corners};
}

inline Filter lanczos(const Scales& scales) {
  constexpr int64_t kLobes = 3;
  const auto weight_at = [](Value d) {
    return sine_ratio(std::numbers::pi * d) * sine_ratio(std::numbers::pi * d / kLobes);
  };
  return {kLobes, weight_at, scales};
}

// As in PyTorch, an axis that keeps its size is copied whatever its scale, though not its gradient.
inline Value resize_by_filter(const Call& call, Value x, const Filter& filter) {
  Builder& g = call.builder();
  return filter_image(call, x, [&](const ResampledAxis& axis) -> Footprints {
    if (axis.input == axis.output) return {axis.positions, full(g, axis.positions.type(), 1)};
    const auto [sources, weights] = filter(axis);
    if (has_value(axis.input) && has_value(axis.output)) return {sources, weights};
    const Value is_kept = g.size(axis.input) == g.size(axis.output);
    const Value is_first = cast(iota(g, sources.size(1)) == 0, axis.real);
    return {where(is_kept, axis.positions, sources), where(is_kept, is_first, weights)};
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
