#pragma once

#include "aten_ops/rule.h"

namespace torch_ort::aten_ops {

// Indices that are safe to use on an axis of this size. One that is not fails `check`.
inline Value checked_index(Value index, const Dim& size, Check check) {
  const Value wide = cast(index, DType::Int64);
  return guard((wide >= 0) & (wide < size_like(wide, size)), wide, 0, std::move(check));
}

inline Value select_indices(const Call& call, Value x, int64_t dim, Value index) {
  const Value data = at_least_1d(x);
  const int64_t axis = wrap_axis(dim, x.rank());
  const Check check = call.check(Check::Kind::Index, "index out of range in self");
  return reshape(gather(data, checked_index(index, data.size(axis), check), axis),
                 call.result().shape);
}

inline Value gather_along(const Call& call, Value x, int64_t dim, Value index) {
  if (index.numel() == 0) return full(call.builder(), call.result(), 0);
  const Value data = at_least_1d(x);
  const int64_t axis = wrap_axis(dim, x.rank());
  const Check check = call.check(Check::Kind::Runtime, "index is out of bounds for dimension");
  const Value safe = checked_index(at_least_1d(index), data.size(axis), check);
  return reshape(gather_elements(data, safe, axis), call.result().shape);
}

// A tensor seen through integer index tensors: its indexed axes are merged into one, and the
// indices into positions along that axis.
struct IndexedAxes {
  Ints order;    // the permutation that brings the indexed axes together
  Shape merged;  // the shape after that, with those axes as one
  int64_t axis;
  Value positions;
};

inline IndexedAxes merge_indexed_axes(const Call& call, Value x, const OptionalValues& indices) {
  const Check check = call.check(Check::Kind::Index, "index is out of bounds for dimension");
  Ints indexed;
  Ints others;
  Value positions = call.builder().constant(DType::Int64, 0);
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const auto given = axis < std::ssize(indices) ? indices[axis] : std::nullopt;
    if (!given) {
      others.push_back(axis);
      continue;
    }
    const Value index = cast(*given, DType::Int64);
    const Value size = size_like(index, x.size(axis));
    const Value safe = checked_index(where(index < 0, index + size, index), x.size(axis), check);
    positions = indexed.empty() ? safe : positions * size + safe;
    indexed.push_back(axis);
  }
  // As in NumPy, indexed axes that are not neighbours move to the front.
  const bool adjacent = indexed.back() - indexed.front() + 1 == std::ssize(indexed);
  const int64_t axis = adjacent ? indexed.front() : 0;
  Shape merged = permuted(x.shape(), others);
  merged.insert(merged.begin() + axis, product(permuted(x.shape(), indexed)));
  others.insert(others.begin() + axis, indexed.begin(), indexed.end());
  return {others, merged, axis, positions};
}

inline Value advanced_index(const Call& call, Value x, const OptionalValues& indices) {
  const auto [order, merged, axis, positions] = merge_indexed_axes(call, x, indices);
  return gather(reshape(transpose(x, order), merged), positions, axis);
}

// Half-precision sums are kept in float32 until the end.
inline Value add_at_indices(Value x, int64_t axis, Value safe_index, Value updates) {
  return scatter_add(widen(x), along_axis(safe_index, axis, x.rank()), widen(updates), axis);
}

inline Value index_add(const Call& call, Value x, int64_t dim, Value index, Value source,
                       Value alpha) {
  const int64_t axis = wrap_axis(dim, x.rank());
  const Check check = call.check(Check::Kind::Index, "index out of range in self");
  const Value updates = widen(source) * cast(alpha, compute_type(x.dtype()));
  return add_at_indices(x, axis, checked_index(index, x.size(axis), check), updates);
}

inline Value add_along(const Call& call, Value x, int64_t dim, Value index, Value source) {
  if (index.numel() == 0) return x;
  const int64_t axis = wrap_axis(dim, x.rank());
  const Check check = call.check(Check::Kind::Runtime, "index is out of bounds for dimension");
  const Value updates = slice(source, Shape(x.rank(), 0), index.shape(), Shape(x.rank(), 1));
  return scatter_add(widen(x), checked_index(index, x.size(axis), check), widen(updates), axis);
}

inline Value accumulate_at(const Call& call, Value x, const OptionalValues& indices, Value values) {
  const auto [order, merged, axis, positions] = merge_indexed_axes(call, x, indices);
  const Value data = reshape(transpose(x, order), merged);
  Shape flat = merged;
  flat[axis] = positions.numel();
  const Value updates = reshape(expand(values, gather(data, positions, axis).shape()), flat);
  const Value added = add_at_indices(data, axis, positions, updates);
  return transpose(reshape(added, permuted(x.shape(), order)), inverse_permutation(order));
}

inline Value embedding_backward(const Call& call, Value grad, Value indices, const Dim& padding) {
  const Shape& shape = call.result().shape;
  const Check check = call.check(Check::Kind::Index, "index out of range in self");
  const Value rows = checked_index(flatten(indices), shape[0], check);
  const Value is_padding = unsqueeze(rows == call.builder().size(padding), 1);
  const Value updates = where(is_padding, 0, reshape(grad, {rows.numel(), shape[1]}));
  return add_at_indices(full(call.builder(), {compute_type(grad.dtype()), shape}, 0), 0, rows,
                        updates);
}

}  // namespace torch_ort::aten_ops
