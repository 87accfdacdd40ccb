#pragma once

// Ops that make each element of their result from a few places in their input, axis by axis. Their
// gradients add each element back at those places.

#include <functional>

#include "aten_ops/rule.h"

namespace torch_ort::aten_ops {

struct ResampledAxis {
  Value positions;  // of the output
  Dim input;
  Dim output;
  int64_t from_end;  // 0 for the last axis
  DType real;        // the type of weights
};

// An input position for each output position, which may be out of range.
struct Tap {
  Value source;
  std::optional<Value> weight;
};

using Taps = std::vector<Tap>;
using TapsOf = std::function<Taps(const ResampledAxis&)>;

inline Value times_weight(Value x, const Tap& tap, int64_t axis) {
  return tap.weight ? widen(x) * along_axis(*tap.weight, axis, x.rank()) : x;
}

inline Taps taps_along(Value x, int64_t axis, const Dim& input, const Dim& output,
                       const TapsOf& taps_of) {
  return taps_of(
      {iota(x.builder(), output), input, output, x.rank() - 1 - axis, compute_type(x.dtype())});
}

inline Value resample(const Call& call, Value x, int64_t axes, const TapsOf& taps_of) {
  for (int64_t axis = x.rank() - 1; axis >= x.rank() - axes; --axis) {
    std::optional<Value> total;
    for (const Tap& tap : taps_along(x, axis, x.size(axis), call.result().shape[axis], taps_of)) {
      const Value term = times_weight(gather(x, within(tap.source, x.size(axis)), axis), tap, axis);
      total = total ? *total + term : term;
    }
    x = total.value();
  }
  return x;
}

inline Value resample_backward(const Call& call, Value grad, int64_t axes, const TapsOf& taps_of) {
  grad = widen(grad);
  for (int64_t axis = grad.rank() - axes; axis < grad.rank(); ++axis) {
    TensorType type = grad.type();
    const Dim& size = type.shape[axis] = call.result().shape[axis];
    Value total = full(call.builder(), type, 0);
    for (const Tap& tap : taps_along(grad, axis, size, grad.size(axis), taps_of)) {
      const Value sources = along_axis(within(tap.source, size), axis, grad.rank());
      total = scatter_add(total, sources, times_weight(grad, tap, axis), axis);
    }
    grad = total;
  }
  return grad;
}

inline TapsOf replicating(const Shape& padding) {
  return [padding](const ResampledAxis& axis) {
    return Taps{{axis.positions - size_like(axis.positions, padding[2 * axis.from_end])}};
  };
}

inline TapsOf reflecting(const Shape& padding) {
  return [padding](const ResampledAxis& axis) {
    const Value last = size_like(axis.positions, axis.input - 1);
    return Taps{{last - abs(last - abs(replicating(padding)(axis)[0].source))}};
  };
}

// The factors that a user asked for, from the last axis backward.
using Scales = std::vector<std::optional<double>>;

// How far apart the output's elements are in the input.
inline Value spacing(const ResampledAxis& axis, const Scales& scales, DType real) {
  Builder& g = axis.positions.builder();
  const double scale = scales[axis.from_end].value_or(0);
  return scale > 0 ? g.constant(real, 1 / scale)
                   : cast(g.size(axis.input), real) / cast(g.size(axis.output), real);
}

// PyTorch does this arithmetic in float32. The "exact" mode has an offset of a half.
inline TapsOf nearest(const Scales& scales, double offset = 0) {
  return [=](const ResampledAxis& axis) {
    const Value real = cast(axis.positions, DType::Float32) + offset;
    return Taps{{cast(real * spacing(axis, scales, DType::Float32), DType::Int64)}};
  };
}

// Some of the CPU's kernels ignore a fractional scale on an axis that keeps or doubles its size.
// `applies` is a bool that says whether this is such a call, if not all are.
inline TapsOf nearest_by_sizes(const Scales& scales, std::optional<Value> applies = {}) {
  return [=](const ResampledAxis& axis) {
    Taps taps = nearest(scales)(axis);
    const double scale = scales[axis.from_end].value_or(0);
    const auto factor = static_cast<int64_t>(scale);
    if (scale == static_cast<double>(factor) || factor < 1 || factor > 2) return taps;
    Builder& g = axis.positions.builder();
    const Value is_whole = g.size(axis.output) == g.size(axis.input * factor);
    taps[0].source =
        where(applies ? is_whole & *applies : is_whole, axis.positions / factor, taps[0].source);
    return taps;
  };
}

// The CPU takes such a kernel for small images.
inline TapsOf nearest_in_images(const Call& call, const Scales& scales) {
  const Shape& sizes = call.result().shape;
  return nearest_by_sizes(scales, call.builder().size(sizes[2] + sizes[3]) <= 128);
}

inline Value source_coordinate(const ResampledAxis& axis, const Scales& scales,
                               bool align_corners) {
  const Value real = cast(axis.positions, axis.real);
  if (!align_corners) return spacing(axis, scales, axis.real) * (real + 0.5) - 0.5;
  return size_like(real, axis.input - 1) / size_like(real, max(axis.output - 1, 1)) * real;
}

inline Taps linear_taps(Value coordinate) {
  const Value first = cast(floor(coordinate), DType::Int64);
  const Value fraction = coordinate - floor(coordinate);
  return {{first, 1 - fraction}, {first + 1, fraction}};
}

// Keys's cubic convolution kernel.
inline Taps cubic_taps(Value coordinate) {
  constexpr double kSlope = -0.75;
  const auto inner = [](Value d) { return ((kSlope + 2) * d - (kSlope + 3)) * d * d + 1; };
  const auto outer = [](Value d) {
    return ((kSlope * d - 5 * kSlope) * d + 8 * kSlope) * d - 4 * kSlope;
  };
  const Value first = cast(floor(coordinate), DType::Int64);
  const Value t = coordinate - floor(coordinate);
  return {{first - 1, outer(t + 1)},
          {first, inner(t)},
          {first + 1, inner(1 - t)},
          {first + 2, outer(2 - t)}};
}

// As in PyTorch, an axis that keeps its size is copied, whatever its scale.
inline TapsOf linear(const Scales& scales, bool align_corners) {
  return [=](const ResampledAxis& axis) {
    if (axis.input == axis.output) return Taps{{axis.positions}};
    Value coordinate = maximum(source_coordinate(axis, scales, align_corners), 0);
    const double scale = align_corners ? 1 : scales[axis.from_end].value_or(1);
    if (scale > 1 && scale < 2 && !(axis.input - axis.output).is_number()) {
      Builder& g = coordinate.builder();
      coordinate = where(g.size(axis.input) == g.size(axis.output), cast(axis.positions, axis.real),
                         coordinate);
    }
    return linear_taps(coordinate);
  };
}

inline TapsOf cubic(const Scales& scales, bool align_corners) {
  return [=](const ResampledAxis& axis) {
    return cubic_taps(source_coordinate(axis, scales, align_corners));
  };
}

// As in PyTorch, the gradient of an image that keeps both its sizes is copied, whatever its scales.
inline Value cubic_backward(const Call& call, Value grad, const Scales& scales,
                            bool align_corners) {
  if (grad.shape() == call.result().shape) return grad;
  return resample_backward(call, grad, 2, cubic(scales, align_corners));
}

inline Value flip(Value x, const Ints& dims) {
  for (const int64_t dim : x.rank() == 0 ? Ints{} : dims) {
    const int64_t axis = wrap_axis(dim, x.rank());
    x = gather(x, x.builder().size(x.size(axis) - 1) - iota(x.builder(), x.size(axis)), axis);
  }
  return x;
}

}  // namespace torch_ort::aten_ops
