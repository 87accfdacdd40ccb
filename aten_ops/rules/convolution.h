#pragma once

#include "aten_ops/rule.h"

namespace torch_ort::aten_ops {

// A list argument with an entry for each spatial axis, where PyTorch lets one stand for all.
inline Ints per_axis(const Ints& given, int64_t axes) {
  return given.size() == 1 ? Ints(axes, given[0]) : given;
}

// How a sliding window moves over the last axes of a tensor.
struct Window {
  Window(int64_t axes, const Ints& stride, const Ints& padding, const Ints& dilation)
      : stride(per_axis(stride, axes)),
        padding(per_axis(padding, axes)),
        dilation(per_axis(dilation, axes)) {}

  Attributes attributes() const {
    Ints pads = padding;
    pads.insert(pads.end(), padding.begin(), padding.end());
    return {{"strides", stride}, {"pads", pads}, {"dilations", dilation}};
  }

  Ints stride;
  Ints padding;
  Ints dilation;
};

inline Value convolve(const Call& call, Value input, Value weight, const std::optional<Value>& bias,
                      const Shape& stride, const Shape& padding, const Shape& dilation,
                      const Dim& groups) {
  const Window window(input.rank() - 2, to_ints(stride), to_ints(padding), to_ints(dilation));
  Attributes attributes = window.attributes();
  attributes.emplace_back("group", groups.number());
  Values operands{input, weight};
  if (bias) operands.push_back(*bias);
  return call.builder().add(Op::Conv, operands, call.result(), attributes);
}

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

}  // namespace torch_ort::aten_ops
