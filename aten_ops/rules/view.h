#pragma once

// On the device a view only changes strides. These rules are for FX graphs, which have view nodes.

#include <algorithm>

#include "aten_ops/rule.h"
#include "runtime/graph/strided.h"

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

// `x` with the elements from `start` along an axis, `step` apart, replaced by those of `update`.
inline Value replace_slice(Value x, Value update, int64_t axis, const Dim& start, const Dim& step) {
  Shape strides = contiguous_strides(x.shape());
  const Dim offset = start * strides[axis];
  strides[axis] = strides[axis] * step;
  return write_strided(x, cast(update, x.dtype()), strides, offset);
}

inline Value slice_scatter(Value x, Value update, int64_t dim, const std::optional<Dim>& start,
                           const Dim& step) {
  const int64_t axis = wrap_axis(dim, x.rank());
  return replace_slice(x, update, axis, slice_start(start, x.size(axis)), step);
}

inline Value select_scatter(Value x, Value update, int64_t dim, const Dim& index) {
  const int64_t axis = wrap_axis(dim, x.rank());
  return replace_slice(x, unsqueeze(update, axis), axis, wrap_position(index, x.size(axis)), 1);
}

// Where a diagonal lies among the elements of `x`. Its axis comes last.
inline Layout diagonal_layout(Value x, int64_t offset, int64_t dim1, int64_t dim2) {
  const int64_t rows = wrap_axis(dim1, x.rank());
  const int64_t columns = wrap_axis(dim2, x.rank());
  const int64_t row = std::max<int64_t>(-offset, 0);
  const int64_t column = std::max<int64_t>(offset, 0);
  const Shape strides = contiguous_strides(x.shape());
  Ints others = axis_range(0, x.rank());
  std::erase_if(others, [&](int64_t axis) { return axis == rows || axis == columns; });
  Layout layout{permuted(x.shape(), others), permuted(strides, others),
                strides[rows] * row + strides[columns] * column};
  layout.sizes.push_back(max(min(x.size(rows) - row, x.size(columns) - column), 0));
  layout.strides.push_back(strides[rows] + strides[columns]);
  return layout;
}

inline Value diagonal_of(const Call& call, Value x, int64_t offset, int64_t dim1, int64_t dim2) {
  const Layout layout = diagonal_layout(x, offset, dim1, dim2);
  const Shape& shape = call.result().shape;
  return gather(flatten(x), strided_positions(x.builder(), shape, layout.strides, layout.offset),
                0);
}

inline Value diagonal_scatter(Value x, Value update, int64_t offset, int64_t dim1, int64_t dim2) {
  if (update.numel() == 0) return x;
  const Layout layout = diagonal_layout(x, offset, dim1, dim2);
  return write_strided(x, cast(update, x.dtype()), layout.strides, layout.offset);
}

// The windows take the place of the axis, and the elements of each come last.
inline Value unfold(const Call& call, Value x, int64_t dim, int64_t step) {
  const Shape& shape = call.result().shape;
  if (x.rank() == 0) return reshape(x, shape);
  Builder& g = x.builder();
  const int64_t axis = wrap_axis(dim, x.rank());
  const Value positions = unsqueeze(iota(g, shape[axis]), 1) * step + iota(g, shape.back());
  Ints order = axis_range(0, x.rank() + 1);
  std::rotate(order.begin() + axis + 1, order.begin() + axis + 2, order.end());
  return transpose(gather(x, positions, axis), order);
}

inline Value repeat(const Call& call, Value x, const Shape& repeats) {
  Shape spaced;
  Shape tiled;
  for (int64_t axis = -std::ssize(repeats); axis < 0; ++axis) {
    const Dim size = axis < -x.rank() ? 1 : x.size(axis);
    spaced.insert(spaced.end(), {1, size});
    tiled.insert(tiled.end(), {repeats.end()[axis], size});
  }
  return reshape(expand(reshape(x, spaced), tiled), call.result().shape);
}

// The padding is given from the last axis backward, and a negative one cuts.
inline Value pad_with(const Call& call, Value x, const Shape& pad, Value value) {
  const Shape& shape = call.result().shape;
  const Shape strides = contiguous_strides(shape);
  Dim offset = 0;
  for (int64_t pair = 0; 2 * pair < std::ssize(pad); ++pair) {
    const int64_t axis = x.rank() - 1 - pair;
    const Dim cut = max(0 - pad[2 * pair], 0);
    x = narrow(x, axis, cut, x.size(axis) - cut + min(pad[2 * pair + 1], 0));
    offset = offset + max(pad[2 * pair], 0) * strides[axis];
  }
  return write_strided(expand(cast(value, x.dtype()), shape), x, strides, offset);
}

inline Value permute(Value x, Ints dims) {
  for (int64_t& axis : dims) axis = wrap_axis(axis, x.rank());
  return transpose(x, std::move(dims));
}

inline Value swap_dims(Value x, int64_t a, int64_t b) {
  return swap_axes(x, wrap_axis(a, x.rank()), wrap_axis(b, x.rank()));
}

}  // namespace torch_ort::aten_ops
