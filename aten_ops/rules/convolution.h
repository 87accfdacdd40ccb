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

inline Attributes convolution_attributes(Value input, const Shape& stride, const Shape& padding,
                                         const Shape& dilation, const Dim& groups) {
  const Window window(input.rank() - 2, to_ints(stride), to_ints(padding), to_ints(dilation));
  Attributes attributes = window.attributes();
  attributes.emplace_back("group", groups.number());
  return attributes;
}

// A transposed convolution is the gradient of a plain one, whose input has the size of its result.
// Each whole stride of output padding gives that convolution one more window, so `input`, which
// stands for the gradient of the windows, gets a zero for it.
inline Value with_added_windows(Value input, const Shape& output_padding,
                                const Attributes& attributes) {
  const Ints strides = Node{.attributes = attributes}.attribute<Ints>("strides");
  const Ints extra = per_axis(to_ints(output_padding), input.rank() - 2);
  for (int64_t axis = 2; axis < input.rank(); ++axis) {
    TensorType zeros = input.type();
    zeros.shape[axis] = extra[axis - 2] / strides[axis - 2];
    if (zeros.shape[axis] != 0) input = concat({input, full(input.builder(), zeros, 0)}, axis);
  }
  return input;
}

inline Value convolve(const Call& call, Value input, Value weight, const std::optional<Value>& bias,
                      bool transposed, const Shape& output_padding, const Attributes& attributes) {
  Values operands{transposed ? with_added_windows(input, output_padding, attributes) : input,
                  weight};
  if (bias && !transposed) operands.push_back(*bias);
  const Value result = call.builder().add(transposed ? Op::ConvGradInput : Op::Conv, operands,
                                          call.result(), attributes);
  return bias && transposed ? widen(result) + along_axis(widen(*bias), 1, input.rank()) : result;
}

inline Values convolution_backward(Value grad, Value input, Value weight, bool transposed,
                                   const Shape& output_padding, const Attributes& attributes) {
  Builder& g = grad.builder();
  const Value grad_bias = flatten(sum(widen(grad), all_but_channels(grad)));
  if (!transposed) {
    return {g.add(Op::ConvGradInput, {grad, weight}, input.type(), attributes),
            g.add(Op::ConvGradWeight, {grad, input}, weight.type(), attributes), grad_bias};
  }
  const Value windows = with_added_windows(input, output_padding, attributes);
  const Value grad_windows = g.add(Op::Conv, {grad, weight}, windows.type(), attributes);
  return {slice(grad_windows, Shape(input.rank(), 0), input.shape(), Shape(input.rank(), 1)),
          g.add(Op::ConvGradWeight, {windows, grad}, weight.type(), attributes), grad_bias};
}

// Where each tap of each window lies in a plane, as (taps of a window, windows).
struct Patches {
  Patches(Builder& g, const Dim& height, const Dim& width, const Ints& kernel, const Window& window)
      : positions(g.constant(DType::Int64, 0)), inside(g.constant(DType::Bool, 1)) {
    for (const int64_t axis : {0, 1}) {
      const Dim& size = axis == 0 ? height : width;
      const int64_t reach = window.dilation[axis] * (kernel[axis] - 1) + 1;
      const Dim count = (size + 2 * window.padding[axis] - reach) / window.stride[axis] + 1;
      const Value at = along_axis(iota(g, kernel[axis]), axis, 4) * window.dilation[axis] +
                       along_axis(iota(g, count), axis + 2, 4) * window.stride[axis] -
                       window.padding[axis];
      positions = positions * g.size(size) + within(at, size);
      inside = inside & (at >= 0) & (at < g.size(size));
    }
    positions = flatten(positions);
    inside = flatten(inside);
  }

  Value positions;
  Value inside;  // as opposed to in the padding
};

inline Value image_to_columns(const Call& call, Value x, const Ints& kernel, const Window& window) {
  const Patches patches(call.builder(), x.size(-2), x.size(-1), kernel, window);
  return reshape(where(patches.inside, gather(as_rows(x, 2), patches.positions, 1), 0),
                 call.result().shape);
}

inline Value columns_to_image(const Call& call, Value columns, const Ints& kernel,
                              const Window& window) {
  const Value image = full(call.builder(), {compute_type(columns.dtype()), call.result().shape}, 0);
  const Patches patches(call.builder(), image.size(-2), image.size(-1), kernel, window);
  const Value planes = as_rows(image, 2);
  const Value updates = reshape(widen(columns), {planes.size(0), patches.positions.size(0)});
  return reshape(scatter_add(planes, patches.positions, where(patches.inside, updates, 0), 1),
                 image.shape());
}

}  // namespace torch_ort::aten_ops
