#pragma once

#include "aten_ops/rules/convolution.h"
#include "aten_ops/rules/indexing.h"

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
  return within(taps, size);
}

// Each window's first maximum, or its last NaN, and the position of that in its plane or volume.
// There are taps for each of the last axes.
inline Values maxima_of_windows(const Call& call, Value x, const Values& taps) {
  const int64_t axes = std::ssize(taps);
  Value positions = taps[0];
  for (int64_t axis = 1; axis < axes; ++axis) {
    const Value outer = reshape(positions, {positions.size(0), 1, positions.size(1), 1});
    positions = reshape(outer * size_like(outer, x.size(axis - axes)) + unsqueeze(taps[axis], 1),
                        {outer.size(0) * taps[axis].size(0), outer.size(2) * taps[axis].size(1)});
  }
  const Value values = gather(as_rows(x, axes), positions, 1);
  const Value peak = reduce(Op::ReduceMax, values, {2});
  const Value rank =
      where(is_nan(values), -positions, where(values == peak, positions, highest(DType::Int32)));
  const Value found = abs(reduce(Op::ReduceMin, cast(rank, DType::Int32), {2}));
  return {reshape(peak, call.result().shape), reshape(found, call.result().shape)};
}

inline Values max_pool(const Call& call, Value x, int64_t axes, const Ints& kernel_size,
                       const Ints& stride, const Ints& padding, const Ints& dilation,
                       bool ceil_mode) {
  const Ints kernel = per_axis(kernel_size, axes);
  const Window window(axes, stride.empty() ? kernel : stride, padding, dilation);
  const Shape& result = call.result().shape;
  Values taps;
  for (int64_t axis = 0; axis < axes; ++axis) {
    taps.push_back(window_taps(call.builder(), x.size(axis - axes), result.end()[axis - axes],
                               kernel[axis], window, axis));
  }
  Values results = maxima_of_windows(call, x, taps);
  if (axes != 2) return results;
  // Images have a tuned kernel, and the indices vanish from the graph unless backward needs them.
  const Value batch = x.rank() == 3 ? unsqueeze(x, 0) : x;
  const Shape pooled{batch.size(0), batch.size(1), result.end()[-2], result.back()};
  Attributes attributes = window.attributes();
  attributes.insert(attributes.end(),
                    {{"kernel_shape", kernel}, {"ceil_mode", int64_t{ceil_mode}}});
  results[0] =
      reshape(call.builder().add(Op::MaxPool, {batch}, {x.dtype(), pooled}, attributes), result);
  return results;
}

// Puts or adds values at their positions in each plane or volume of a result of zeros.
inline Value unpool(const Call& call, Value values, Value indices, int64_t axes,
                    const std::string& reduction) {
  const Value zeros =
      as_rows(full(call.builder(), {compute_type(values.dtype()), call.result().shape}, 0), axes);
  const Check check = call.check(Check::Kind::Runtime, "Found an invalid max index");
  const Value safe = checked_index(as_rows(indices, axes), zeros.size(1), check);
  return reshape(scatter(zeros, safe, as_rows(widen(values), axes), 1, reduction),
                 call.result().shape);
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

// An average over boxes is one along each of the last axes, and so is its gradient.
struct AveragedAxis {
  Spans inputs;   // of each output
  Spans outputs;  // of each input
  Value divisor;  // of each output
};

using AveragedAxes = std::vector<AveragedAxis>;

inline Value pool_divisor(const AveragedAxes& axes, std::optional<int64_t> given, DType dtype) {
  Value divisor = axes[0].divisor.builder().constant(DType::Int64, given.value_or(1));
  if (given) return cast(divisor, dtype);
  for (const AveragedAxis& axis : axes) divisor = unsqueeze(divisor, divisor.rank()) * axis.divisor;
  return cast(divisor, dtype);
}

inline Value sum_boxes(Value x, const AveragedAxes& axes, Spans AveragedAxis::* spans) {
  int64_t position = x.rank() - std::ssize(axes);
  for (const AveragedAxis& axis : axes) x = sum_spans(x, position++, axis.*spans);
  return x;
}

inline Value average_pool(Value x, const AveragedAxes& axes, std::optional<int64_t> divisor) {
  const Value sums = sum_boxes(widen(x), axes, &AveragedAxis::inputs);
  return sums / pool_divisor(axes, divisor, sums.dtype());
}

inline Value average_pool_backward(Value grad, const AveragedAxes& axes,
                                   std::optional<int64_t> divisor) {
  const Value shares = widen(grad) / pool_divisor(axes, divisor, compute_type(grad.dtype()));
  return sum_boxes(shares, axes, &AveragedAxis::outputs);
}

// The divisor may count padding, but never what ceil_mode lets a window hang over beyond that.
inline AveragedAxes sliding_windows(Value input, const Shape& output, int64_t axes,
                                    const Ints& kernel_size, const Ints& stride,
                                    const Ints& padding, bool count_padding) {
  Builder& g = input.builder();
  const Ints kernels = per_axis(kernel_size, axes);
  const Window window(axes, stride.empty() ? kernels : stride, padding, {1});
  AveragedAxes averaged;
  for (int64_t axis = 0; axis < axes; ++axis) {
    const int64_t kernel = kernels[axis];
    const int64_t step = window.stride[axis];
    const int64_t pad = window.padding[axis];
    const Dim& size = input.size(axis - axes);
    const Dim& windows = output.end()[axis - axes];
    const Value origin = iota(g, windows) * step - pad;
    const Spans inputs{maximum(origin, 0), minimum(origin + kernel, g.size(size)), kernel};
    const Value position = iota(g, size) + pad;
    const Spans outputs{maximum(position - kernel + step, 0) / step,
                        minimum(position / step + 1, g.size(windows)), (kernel + step - 1) / step};
    const Value padded = minimum(origin + kernel, g.size(size + pad)) - origin;
    averaged.push_back({inputs, outputs, count_padding ? padded : inputs.end - inputs.begin});
  }
  return averaged;
}

// `count` spans that together cover an axis, as evenly as they can.
inline Spans covering(Builder& g, const Dim& count, const Dim& size) {
  const Value scaled = iota(g, count) * g.size(size);
  return {scaled / g.size(count), (scaled + g.size(size + count - 1)) / g.size(count),
          (size + count - 1) / count + 1};
}

inline AveragedAxes adaptive_windows(Value input, const Shape& output, int64_t axes) {
  Builder& g = input.builder();
  AveragedAxes averaged;
  for (int64_t axis = -axes; axis < 0; ++axis) {
    const Spans inputs = covering(g, output.end()[axis], input.size(axis));
    averaged.push_back(
        {inputs, covering(g, input.size(axis), output.end()[axis]), inputs.end - inputs.begin});
  }
  return averaged;
}

inline Values adaptive_max_pool(const Call& call, Value x, int64_t axes) {
  Builder& g = call.builder();
  Values taps;
  for (int64_t axis = -axes; axis < 0; ++axis) {
    const auto [begin, end, longest] = covering(g, call.result().shape.end()[axis], x.size(axis));
    taps.push_back(minimum(unsqueeze(begin, 1) + iota(g, longest), unsqueeze(end - 1, 1)));
  }
  return maxima_of_windows(call, x, taps);
}

}  // namespace torch_ort::aten_ops
