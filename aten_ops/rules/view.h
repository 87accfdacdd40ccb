#pragma once

// On the device a view only changes strides. These rules are for FX graphs, which have view nodes.

#include "aten_ops/rule.h"

namespace torch_ort::aten_ops {

// Counts a negative position from the end. This is arithmetic because it may be symbolic.
inline Dim wrap_position(const Dim& position, const Dim& size) {
  return position + size * min(max(0 - position, 0), 1);
}

inline Dim slice_start(const std::optional<Dim>& start, const Dim& size) {
  return start ? min(max(wrap_position(*start, size), 0), size) : 0;
}

inline Value slice_of(const Call& call, Value x, int64_t dim, const std::optional<Dim>& start,
                      const Dim& step) {
  const int64_t axis = wrap_axis(dim, x.rank());
  return narrow(x, axis, slice_start(start, x.size(axis)), call.result().shape[axis], step);
}

inline Value select(const Call& call, Value x, int64_t dim, const Dim& index) {
  const int64_t axis = wrap_axis(dim, x.rank());
  return reshape(narrow(x, axis, wrap_position(index, x.size(axis)), 1), call.result().shape);
}

inline Values split(const Call& call, Value x, int64_t dim) {
  const int64_t axis = wrap_axis(dim, x.rank());
  Values parts;
  Dim start = 0;
  for (const TensorType& part : call.results()) {
    const Dim count = std::ssize(part.shape) == x.rank() ? part.shape[axis] : 1;
    parts.push_back(reshape(narrow(x, axis, start, count), part.shape));
    start = start + count;
  }
  return parts;
}

inline Value permute(Value x, Ints dims) {
  for (int64_t& axis : dims) axis = wrap_axis(axis, x.rank());
  return transpose(x, std::move(dims));
}

inline Value swap_dims(Value x, int64_t a, int64_t b) {
  return swap_axes(x, wrap_axis(a, x.rank()), wrap_axis(b, x.rank()));
}

}  // namespace torch_ort::aten_ops
