#pragma once

// Ops that write or combine values at indices. Half-precision sums stay in float32 until the end.

#include "aten_ops/rules/indexing.h"
#include "runtime/graph/strided.h"

namespace torch_ort::aten_ops {

// How an update meets the element at its index. It takes the names that any of PyTorch's ops use.
struct Combination {
  std::string name;  // empty to replace the element
  bool include_self = true;
};

// How many updates each element of `x` gets. Along an axis on which the indices repeat, so does
// that.
inline Value count_updates(Value x, Value indices, Shape updates, int64_t axis) {
  Shape shape = x.shape();
  for (int64_t i = 0; i < x.rank(); ++i) {
    const bool repeats = i < x.rank() - indices.rank() || indices.size(i - x.rank()) == 1;
    if (i != axis && repeats && updates[i] == shape[i]) updates[i] = shape[i] = 1;
  }
  Builder& g = x.builder();
  return scatter_add(full(g, {DType::Int64, shape}, 0), indices,
                     full(g, {DType::Int64, updates}, 1), axis);
}

inline Value combine_at(Value x, Value indices, Value updates, int64_t axis,
                        const Combination& how) {
  const std::string& name = how.name;
  if (name.empty()) return scatter(x, indices, updates, axis);
  Value data = widen(x);
  std::pair<std::string, Number> reduction{"add", 0};  // with its neutral element
  if (name == "prod" || name == "multiply") reduction = {"mul", 1};
  if (name == "amax" || name == "max") reduction = {"max", lowest(x.dtype())};
  if (name == "amin" || name == "min") reduction = {"min", highest(x.dtype())};
  const auto counts = [&] { return count_updates(data, indices, updates.shape(), axis); };
  if (!how.include_self) data = where(counts() > 0, reduction.second, data);
  const Value combined = scatter(data, indices, widen(updates), axis, reduction.first);
  if (name != "mean") return combined;
  return combined / cast(maximum(counts() + int64_t{how.include_self}, 1), data.dtype());
}

// scatter() and its kin, with an index for each update. A source without axes stands for them all.
inline Value scatter_along(const Call& call, Value input, int64_t dim, Value index, Value source,
                           const Combination& how = {}) {
  if (index.numel() == 0) return input;
  const Value x = at_least_1d(input);
  const int64_t axis = wrap_axis(dim, x.rank());
  const Check check = call.check(Check::Kind::Runtime, "index is out of bounds for dimension");
  const Value safe = checked_index(unexpanded(at_least_1d(index)), x.size(axis), check);
  const Shape shape = at_least_1d(index).shape();
  const Value updates = source.rank() == 0
                            ? expand(cast(source, x.dtype()), shape)
                            : slice(source, Shape(x.rank(), 0), shape, Shape(x.rank(), 1));
  return reshape(combine_at(x, safe, updates, axis, how), input.shape());
}

// index_add() and its kin, with an index for each slice of the source.
inline Value scatter_slices(const Call& call, Value input, int64_t dim, Value index, Value source,
                            const Combination& how = {}) {
  const Value x = at_least_1d(input);
  const int64_t axis = wrap_axis(dim, x.rank());
  const Check check = call.check(Check::Kind::Index, "index out of range in self");
  const Value safe = along_axis(checked_index(index, x.size(axis), check), axis, x.rank());
  return reshape(combine_at(x, safe, at_least_1d(source), axis, how), input.shape());
}

inline Value scaled(Value x, Value alpha) {
  return widen(x) * cast(alpha, compute_type(x.dtype()));
}

inline Value index_fill(const Call& call, Value input, int64_t dim, Value index, Value value) {
  const Value x = at_least_1d(input);
  const int64_t axis = wrap_axis(dim, x.rank());
  const Check check = call.check(Check::Kind::Index, "index is out of bounds for dimension");
  const Value safe = wrapped_index(flatten(index), x.size(axis), check);
  Shape slices = x.shape();
  slices[axis] = safe.numel();
  const Value filling = expand(cast(value, x.dtype()), slices);
  return reshape(scatter(x, along_axis(safe, axis, x.rank()), filling, axis), input.shape());
}

inline Value put(const Call& call, Value x, Value index, Value source, bool accumulate) {
  const Check check = call.check(Check::Kind::Index, "out of range: tried to access an index");
  const Value safe = wrapped_index(flatten(index), x.numel(), check);
  return reshape(combine_at(flatten(x), safe, flatten(source), 0, {accumulate ? "add" : ""}),
                 x.shape());
}

inline Value index_put(const Call& call, Value x, const OptionalValues& indices, Value values,
                       bool accumulate) {
  if (const auto& mask = indices.back(); mask && mask->dtype() == DType::Bool) {
    Shape shape = mask->shape();
    shape.resize(x.rank() - std::ssize(indices) + 1, 1);
    return where(reshape(*mask, shape),
                 accumulate ? cast(widen(x) + widen(values), x.dtype()) : values, x);
  }
  const auto [order, merged, axis, positions, offsets] = merge_indexed_axes(call, x, indices);
  const Value data = reshape(transpose(x, order), merged);
  Shape flat = merged;
  flat[axis] = positions.numel();
  const Value updates = reshape(expand(values, gather(data, positions, axis).shape()), flat);
  const Combination how{accumulate ? "add" : ""};
  if (offsets) {
    // Bringing those axes together would copy the whole tensor.
    const Shape strides = permuted(contiguous_strides(x.shape()), order);
    const Shape rest(flat.begin() + 1, flat.end());
    const Value targets = along_axis(*offsets, 0, data.rank()) +
                          strided_positions(call.builder(), rest,
                                            {strides.end() - std::ssize(rest), strides.end()}, 0);
    return reshape(combine_at(flatten(x), flatten(targets), flatten(updates), 0, how), x.shape());
  }
  const Value changed =
      combine_at(data, along_axis(positions, axis, data.rank()), updates, axis, how);
  return transpose(reshape(changed, permuted(x.shape(), order)), inverse_permutation(order));
}

inline Value masked_scatter(const Call& call, Value x, Value mask, Value source) {
  const Shape& shape = call.result().shape;
  const Value taken = cumsum(cast(flatten(expand(mask, shape)), DType::Int64), 0);
  const Check check =
      call.check(Check::Kind::Runtime, "Number of elements of source < number of ones in mask");
  const Value safe = checked_index(maximum(taken - 1, 0), source.numel(), check);
  return where(mask, reshape(gather(flatten(source), safe, 0), shape), x);
}

// The gradient has an axis of windows at `dim`, and the elements of each window last.
inline Value unfold_backward(const Call& call, Value grad, int64_t dim, int64_t step) {
  Builder& g = call.builder();
  const Shape& shape = call.result().shape;
  const int64_t axis = wrap_axis(dim, std::ssize(shape));
  Ints order = axis_range(0, grad.rank() - 1);
  order.insert(order.begin() + axis + 1, grad.rank() - 1);
  const Value positions = unsqueeze(iota(g, grad.size(axis)), 1) * step + iota(g, grad.size(-1));
  const Value windows = transpose(grad, order);
  Shape merged = windows.shape();
  merged.erase(merged.begin() + axis);
  merged[axis] = positions.numel();
  Shape whole = shape;
  whole[axis] = merged[axis];
  return combine_at(full(g, call.result(), 0),
                    along_axis(within(positions, shape[axis]), axis, std::ssize(shape)),
                    expand(reshape(windows, merged), whole), axis, {"add"});
}

}  // namespace torch_ort::aten_ops
