#pragma once

#include "aten_ops/rule.h"

namespace torch_ort::aten_ops {

inline Value literal(const Call& call, int64_t number) {
  return call.builder().constant(call.result().dtype, number);
}

// PyTorch's CPU kernel works in 64 bits, whatever the dtype.
inline Value arange(const Call& call, Value start, Value step) {
  const DType wide = is_floating(call.result().dtype) ? DType::Float64 : DType::Int64;
  const Value steps = cast(iota(call.builder(), call.result().shape[0]), wide);
  return cast(start, wide) + steps * cast(step, wide);
}

inline Value concatenate(const Call& call, const OptionalValues& tensors, int64_t dim) {
  const auto& [dtype, shape] = call.result();
  Values parts;
  for (const auto& tensor : tensors) {
    // An empty vector may stand among tensors of any rank.
    if (tensor && tensor->shape() != Shape{0}) parts.push_back(cast(*tensor, dtype));
  }
  if (parts.empty()) return literal(call, 0);
  return concat(parts, wrap_axis(dim, std::ssize(shape)));
}

inline Value roll(Value x, const Shape& shifts, const Ints& dims) {
  if (dims.empty()) return reshape(roll(flatten(x), shifts, {0}), x.shape());
  for (size_t i = 0; i < dims.size(); ++i) {
    const int64_t axis = wrap_axis(dims[i], x.rank());
    const Dim size = x.size(axis);
    const Dim wrapped = shifts[i] - shifts[i] / size * size;
    x = concat({narrow(x, axis, size - wrapped, wrapped), narrow(x, axis, 0, size - wrapped)},
               axis);
  }
  return x;
}

// The column of each element of a matrix, and the column at which its row meets a diagonal.
inline Value columns_of(Value x) { return coordinates(x.builder(), x.shape(), x.rank() - 1); }
inline Value crossings_of(Value x, const Dim& diagonal) {
  return coordinates(x.builder(), x.shape(), x.rank() - 2) + x.builder().size(diagonal);
}

inline Value lower_triangle(Value x, const Dim& diagonal) {
  return where(columns_of(x) <= crossings_of(x, diagonal), x, 0);
}

inline Value upper_triangle(Value x, const Dim& diagonal) {
  return where(columns_of(x) >= crossings_of(x, diagonal), x, 0);
}

// Each half counts from its own end, so that both ends are exact.
inline Value evenly_spaced(const Call& call, Value start, Value end, DType dtype) {
  Builder& g = call.builder();
  const Dim& count = call.result().shape[0];
  const Value position = iota(g, count);
  const Value first = cast(start, dtype);
  const Value last = cast(end, dtype);
  const Value step = (last - first) / size_like(first, max(count - 1, 1));
  return where(position < g.size(max(count / 2, 1)), first + step * cast(position, dtype),
               last - step * cast(g.size(count - 1) - position, dtype));
}

inline Value linspace(const Call& call, Value start, Value end) {
  const DType dtype = call.result().dtype;
  return evenly_spaced(call, cast(start, dtype), cast(end, dtype), DType::Float64);
}

inline Value identity_matrix(const Call& call) {
  const Value matrix = full(call.builder(), call.result(), 0);
  return columns_of(matrix) == crossings_of(matrix, 0);
}

inline Value shuffle_channels(Value x, const Dim& groups) {
  const Dim rest = product(std::span(x.shape()).subspan(2));
  return reshape(swap_axes(reshape(x, {x.size(0), groups, x.size(1) / groups, rest}), 1, 2),
                 x.shape());
}

}  // namespace torch_ort::aten_ops
