#pragma once

#include <array>

#include "aten_ops/rules/convolution.h"

namespace torch_ort::aten_ops {

// The coordinates that each window covers along one axis, as (windows, kernel). A tap that falls
// in the padding repeats the window's nearest real one, which cannot change a maximum.
inline Value window_taps(Builder& g, const Dim& size, const Dim& windows, int64_t kernel,
                         const Window& window, int64_t axis) {
  const int64_t dilation = window.dilation[axis];
  const Value origin = unsqueeze(iota(g, windows), 1) * window.stride[axis] - window.padding[axis];
  const Value first = (maximum(-origin, 0) + (dilation - 1)) / dilation;
  const Value last = (g.size(size - 1) - origin) / dilation;
  const Value taps = origin + minimum(maximum(iota(g, kernel), first), last) * dilation;
  return minimum(maximum(taps, 0), g.size(size - 1));
}

// The position in its plane of each window's first maximum, or of its last NaN.
inline Value max_pool_indices(Value x, const Shape& pooled, const Ints& kernel,
                              const Window& window) {
  Builder& g = x.builder();
  const Value rows = window_taps(g, x.size(2), pooled[2], kernel[0], window, 0);
  const Value columns = window_taps(g, x.size(3), pooled[3], kernel[1], window, 1);
  const Shape windows{pooled[2], pooled[3], kernel[0] * kernel[1]};
  const Value positions = reshape(reshape(rows, {pooled[2], 1, kernel[0], 1}) * g.size(x.size(3)) +
                                      reshape(columns, {pooled[3], 1, kernel[1]}),
                                  windows);
  const Value values =
      gather(reshape(x, {x.size(0), x.size(1), x.size(2) * x.size(3)}), positions, 2);
  const Value peak = reduce(Op::ReduceMax, values, {4});
  const Value rank =
      where(is_nan(values), -positions, where(values == peak, positions, highest(DType::Int32)));
  return abs(reduce(Op::ReduceMin, cast(rank, DType::Int32), {4}));
}

inline Values max_pool(const Call& call, Value input, const Ints& kernel_size, const Ints& stride,
                       const Ints& padding, const Ints& dilation, bool ceil_mode) {
  const Ints kernel = per_axis(kernel_size, 2);
  const Window window(2, stride.empty() ? kernel : stride, padding, dilation);
  const Value x = input.rank() == 3 ? unsqueeze(input, 0) : input;
  const Shape& result = call.result().shape;
  const Shape pooled{x.size(0), x.size(1), result.end()[-2], result.back()};
  Attributes attributes = window.attributes();
  attributes.insert(attributes.end(),
                    {{"kernel_shape", kernel}, {"ceil_mode", int64_t{ceil_mode}}});
  return {reshape(call.builder().add(Op::MaxPool, {x}, {x.dtype(), pooled}, attributes), result),
          reshape(max_pool_indices(x, pooled, kernel, window), result)};
}

inline Value max_pool_backward(Value grad, Value input, Value indices) {
  const auto as_planes = [](Value x) {
    return reshape(x, {product(std::span(x.shape()).first(x.rank() - 2)), x.size(-2) * x.size(-1)});
  };
  const Value zeros =
      as_planes(full(grad.builder(), {compute_type(grad.dtype()), input.shape()}, 0));
  // These are the forward pass's own indices, but a user could pass any.
  const Value safe =
      minimum(maximum(as_planes(indices), 0), grad.builder().size(zeros.size(1) - 1));
  return reshape(scatter_add(zeros, safe, as_planes(widen(grad)), 1), input.shape());
}

// For each position of a result along one axis, the range of positions that it adds up.
struct Spans {
  Value begin;
  Value end;
  Dim longest;
};

inline Value sum_spans(Value x, int64_t axis, const Spans& spans) {
  Builder& g = x.builder();
  const Value taps = unsqueeze(spans.begin, 1) + iota(g, spans.longest);
  const Value values = gather(x, minimum(taps, g.size(x.size(axis) - 1)), axis);
  Shape broadcast = taps.shape();
  broadcast.resize(values.rank() - axis, 1);
  const Value inside = reshape(taps < unsqueeze(spans.end, 1), broadcast);
  Shape shape = x.shape();
  shape[axis] = taps.size(0);
  return reshape(sum(where(inside, values, 0), {axis + 1}), shape);
}

// An average over rectangles is one along each of the last two axes, and so is its gradient.
struct AveragedAxis {
  Spans inputs;   // of each output
  Spans outputs;  // of each input
  Value divisor;  // of each output
};

using AveragedAxes = std::array<AveragedAxis, 2>;

inline Value pool_divisor(const AveragedAxes& axes, std::optional<int64_t> given, DType dtype) {
  if (given) return axes[0].divisor.builder().constant(dtype, *given);
  return cast(unsqueeze(axes[0].divisor, 1) * axes[1].divisor, dtype);
}

inline Value average_pool(Value x, const AveragedAxes& axes, std::optional<int64_t> divisor) {
  const Value sums =
      sum_spans(sum_spans(widen(x), x.rank() - 2, axes[0].inputs), x.rank() - 1, axes[1].inputs);
  return sums / pool_divisor(axes, divisor, sums.dtype());
}

inline Value average_pool_backward(Value grad, const AveragedAxes& axes,
                                   std::optional<int64_t> divisor) {
  const Value shares = widen(grad) / pool_divisor(axes, divisor, compute_type(grad.dtype()));
  return sum_spans(sum_spans(shares, grad.rank() - 2, axes[0].outputs), grad.rank() - 1,
                   axes[1].outputs);
}

// The divisor may count padding, but never what ceil_mode lets a window hang over beyond that.
inline AveragedAxes sliding_windows(Value input, const Shape& output, const Ints& kernel_size,
                                    const Ints& stride, const Ints& padding, bool count_padding) {
  Builder& g = input.builder();
  const Ints kernels = per_axis(kernel_size, 2);
  const Window window(2, stride.empty() ? kernels : stride, padding, {1});
  const auto along = [&](int64_t axis) {
    const int64_t kernel = kernels[axis];
    const int64_t step = window.stride[axis];
    const int64_t pad = window.padding[axis];
    const Dim& size = input.size(axis - 2);
    const Dim& windows = output.end()[axis - 2];
    const Value origin = iota(g, windows) * step - pad;
    const Spans inputs{maximum(origin, 0), minimum(origin + kernel, g.size(size)), kernel};
    const Value position = iota(g, size) + pad;
    const Spans outputs{maximum(position - kernel + step, 0) / step,
                        minimum(position / step + 1, g.size(windows)), (kernel + step - 1) / step};
    const Value padded = minimum(origin + kernel, g.size(size + pad)) - origin;
    return AveragedAxis{inputs, outputs, count_padding ? padded : inputs.end - inputs.begin};
  };
  return {along(0), along(1)};
}

inline AveragedAxes adaptive_windows(Value input, const Shape& output) {
  Builder& g = input.builder();
  const auto covering = [&](const Dim& count, const Dim& size) {
    const Value scaled = iota(g, count) * g.size(size);
    return Spans{scaled / g.size(count), (scaled + g.size(size + count - 1)) / g.size(count),
                 (size + count - 1) / count + 1};
  };
  const auto along = [&](int64_t axis) {
    const Spans inputs = covering(output.end()[axis], input.size(axis));
    return AveragedAxis{inputs, covering(input.size(axis), output.end()[axis]),
                        inputs.end - inputs.begin};
  };
  return {along(-2), along(-1)};
}

}  // namespace torch_ort::aten_ops
