#pragma once

// Ops that copy each element of their result from a place in their input, axis by axis. Their
// gradients add each element back at that place.

#include <functional>

#include "aten_ops/rule.h"

namespace torch_ort::aten_ops {

// The input position of each output position. `from_end` is 0 for the last axis.
using SourceOf =
    std::function<Value(Value positions, const Dim& input, const Dim& output, int64_t from_end)>;

inline Value resample(const Call& call, Value x, int64_t axes, const SourceOf& source_of) {
  for (int64_t axis = x.rank() - axes; axis < x.rank(); ++axis) {
    const Dim& size = call.result().shape[axis];
    x = gather(x, source_of(iota(call.builder(), size), x.size(axis), size, x.rank() - 1 - axis),
               axis);
  }
  return x;
}

inline Value resample_backward(const Call& call, Value grad, int64_t axes,
                               const SourceOf& source_of) {
  Builder& g = call.builder();
  grad = widen(grad);
  for (int64_t axis = grad.rank() - axes; axis < grad.rank(); ++axis) {
    TensorType type = grad.type();
    type.shape[axis] = call.result().shape[axis];
    const Value sources = source_of(iota(g, grad.size(axis)), type.shape[axis], grad.size(axis),
                                    grad.rank() - 1 - axis);
    grad = scatter_add(full(g, type, 0), along_axis(sources, axis, grad.rank()), grad, axis);
  }
  return grad;
}

inline Value within(Value positions, const Dim& size) {
  return minimum(maximum(positions, 0), positions.builder().size(size - 1));
}

inline SourceOf replicating(const Shape& padding) {
  return [padding](Value positions, const Dim& input, const Dim&, int64_t from_end) {
    return within(positions - size_like(positions, padding[2 * from_end]), input);
  };
}

inline SourceOf reflecting(const Shape& padding) {
  return [padding](Value positions, const Dim& input, const Dim&, int64_t from_end) {
    const Value last = size_like(positions, input - 1);
    return within(last - abs(last - abs(positions - size_like(positions, padding[2 * from_end]))),
                  input);
  };
}

// The scales are given from the last axis backward. PyTorch does this arithmetic in float32.
inline SourceOf nearest(const std::vector<std::optional<double>>& scales) {
  return [scales](Value positions, const Dim& input, const Dim& output, int64_t from_end) {
    const Value real = cast(positions, DType::Float32);
    const double scale = scales[from_end].value_or(0);
    const Value step = scale > 0 ? real.builder().constant(DType::Float32, 1 / scale)
                                 : size_like(real, input) / size_like(real, output);
    return within(cast(real * step, DType::Int64), input);
  };
}

inline Value flip(Value x, const Ints& dims) {
  for (const int64_t dim : x.rank() == 0 ? Ints{} : dims) {
    const int64_t axis = wrap_axis(dim, x.rank());
    x = gather(x, x.builder().size(x.size(axis) - 1) - iota(x.builder(), x.size(axis)), axis);
  }
  return x;
}

}  // namespace torch_ort::aten_ops
