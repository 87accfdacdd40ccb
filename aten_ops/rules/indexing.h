#pragma once

#include "aten_ops/rule.h"

namespace torch_ort::aten_ops {

// Indices that are safe to use on an axis of this size. One that is not fails `check`.
inline Value checked_index(Value index, const Dim& size, Check check) {
  const Value wide = cast(index, DType::Int64);
  return guard((wide >= 0) & (wide < size_like(wide, size)), wide, 0, std::move(check));
}

// The same, for an index that may count from the end.
inline Value wrapped_index(Value index, const Dim& size, Check check) {
  const Value wide = cast(index, DType::Int64);
  return checked_index(where(wide < 0, wide + size_like(wide, size), wide), size, std::move(check));
}

// An index tensor without the repeats of an `expand`, so that each index is checked and read once.
inline Value unexpanded(Value index) {
  if (index.node().op != Op::Expand) return index;
  Shape shape = index.input(0).shape();
  shape.insert(shape.begin(), index.rank() - shape.size(), 1);
  return reshape(index.input(0), shape);
}

inline Value take(const Call& call, Value x, Value index) {
  const Check check = call.check(Check::Kind::Index, "out of range: tried to access an index");
  return gather(flatten(x), wrapped_index(index, x.numel(), check), 0);
}

inline Value select_indices(const Call& call, Value x, int64_t dim, Value index) {
  const Value data = at_least_1d(x);
  const int64_t axis = wrap_axis(dim, x.rank());
  const Check check = call.check(Check::Kind::Index, "index out of range in self");
  return reshape(gather(data, checked_index(index, data.size(axis), check), axis),
                 call.result().shape);
}

inline Value gather_along(const Call& call, Value x, int64_t dim, Value index) {
  const Value data = at_least_1d(x);
  const int64_t axis = wrap_axis(dim, x.rank());
  const Check check = call.check(Check::Kind::Runtime, "index is out of bounds for dimension");
  const Value safe = checked_index(unexpanded(at_least_1d(index)), data.size(axis), check);
  return reshape(gather_elements(data, expand(safe, at_least_1d(index).shape()), axis),
                 call.result().shape);
}

// A tensor seen through integer index tensors: its indexed axes are merged into one, and the
// indices into positions along that axis.
struct IndexedAxes {
  Ints order;    // the permutation that brings the indexed axes together
  Shape merged;  // the shape after that, with those axes as one
  int64_t axis;
  Value positions;
  std::optional<Value> offsets;  // if the axes are not neighbours: the positions among all elements
};

inline IndexedAxes merge_indexed_axes(const Call& call, Value x, const OptionalValues& indices) {
  const Check check = call.check(Check::Kind::Index, "index is out of bounds for dimension");
  Ints indexed;
  Ints others;
  Value positions = call.builder().constant(DType::Int64, 0);
  Value offsets = positions;
  const Shape strides = contiguous_strides(x.shape());
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const auto given = axis < std::ssize(indices) ? indices[axis] : std::nullopt;
    if (!given) {
      others.push_back(axis);
      continue;
    }
    const Value safe = wrapped_index(*given, x.size(axis), check);
    positions = indexed.empty() ? safe : positions * size_like(safe, x.size(axis)) + safe;
    offsets = offsets + safe * size_like(safe, strides[axis]);
    indexed.push_back(axis);
  }
  // As in NumPy, indexed axes that are not neighbours move to the front.
  const bool adjacent = indexed.back() - indexed.front() + 1 == std::ssize(indexed);
  const int64_t axis = adjacent ? indexed.front() : 0;
  Shape merged = permuted(x.shape(), others);
  merged.insert(merged.begin() + axis, product(permuted(x.shape(), indexed)));
  others.insert(others.begin() + axis, indexed.begin(), indexed.end());
  return {others, merged, axis, positions, adjacent ? std::nullopt : std::optional(offsets)};
}

inline Value advanced_index(const Call& call, Value x, const OptionalValues& indices) {
  const auto [order, merged, axis, positions, offsets] = merge_indexed_axes(call, x, indices);
  return gather(reshape(transpose(x, order), merged), positions, axis);
}

// The coordinates of the first elements that are not zero, a row for each, and then rows of `fill`.
inline Value first_nonzeros(const Call& call, Value x, int64_t fill) {
  Builder& g = call.builder();
  const Dim& count = call.result().shape[0];
  const Value found = cast(flatten(x), DType::Bool);
  const Value row = cumsum(cast(found, DType::Int64), 0) - 1;
  // All the others land in one spare row.
  const Value slots = minimum(where(found, row, g.size(count)), g.size(count));
  const Value spread =
      scatter(full(g, {DType::Int64, {count + 1}}, -1), slots, iota(g, x.numel()), 0);
  const Value flat = unsqueeze(narrow(spread, 0, 0, count), 1);
  const Shape strides = contiguous_strides(x.shape());
  Values columns;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const Value coordinate =
        fmod(flat / g.size(max(strides[axis], 1)), g.size(max(x.size(axis), 1)));
    columns.push_back(where(flat < 0, fill, coordinate));
  }
  return concat(columns, 1);
}

}  // namespace torch_ort::aten_ops
