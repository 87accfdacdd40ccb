#pragma once

#include "aten_ops/rules/convolution.h"
#include "aten_ops/rules/indexing.h"
#include "runtime/graph/functions.h"
#include "runtime/graph/pooling.h"

namespace torch_ort::aten_ops {

inline Attributes pooling_attributes(int64_t axes, const Ints& kernel_size, const Ints& stride,
                                     const Ints& padding, const Ints& dilation, bool ceil_mode) {
  const Ints kernel = per_axis(kernel_size, axes);
  Attributes attributes =
      Window(axes, stride.empty() ? kernel : stride, padding, dilation).attributes();
  attributes.insert(attributes.end(),
                    {{"kernel_shape", kernel}, {"ceil_mode", int64_t{ceil_mode}}});
  return attributes;
}

inline Shape as_batch(Shape images) {
  if (images.size() == 3) images.insert(images.begin(), 1);
  return images;
}

// The indices vanish from the graph unless backward needs them.
inline Values max_pool_images(const Call& call, Value x, const Attributes& pooling) {
  const Shape& shape = call.result().shape;
  const Value maxima = call.builder().add(Op::MaxPoolWithIndices, {reshape(x, as_batch(x.shape()))},
                                          {x.dtype(), as_batch(shape)}, pooling);
  return {reshape(maxima, shape), reshape(extra(maxima, 1, {DType::Int64, maxima.shape()}), shape)};
}

inline Values max_pool_volumes(const Call& call, Value x, const Attributes& pooling) {
  return maxima_of_windows(x, window_taps(x, call.result().shape, pooling), call.result().shape);
}

inline Value max_pool_images_backward(const Call& call, Value grad, Value indices,
                                      const Attributes& pooling) {
  const Shape shape = as_batch(call.result().shape);
  const Check check = call.check(Check::Kind::Runtime, "Found an invalid max index");
  const Value safe = checked_index(indices, shape[2] * shape[3], check);
  const Shape pooled = as_batch(grad.shape());
  return reshape(call.builder().add(Op::MaxPoolGrad, {reshape(grad, pooled), reshape(safe, pooled)},
                                    {grad.dtype(), shape}, pooling),
                 call.result().shape);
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
  return maxima_of_windows(x, taps, call.result().shape);
}

}  // namespace torch_ort::aten_ops
