#pragma once

#include "aten_ops/rules/indexing.h"
#include "aten_ops/rules/scan.h"

namespace torch_ort::aten_ops {

// The elements at these positions along `axis`, and the positions, in the shape of the results.
inline Values picked(const Call& call, Value x, Value positions, int64_t axis) {
  const Shape& shape = call.result().shape;
  return {reshape(gather_elements(x, positions, axis), shape), reshape(positions, shape)};
}

// As many of the least or the greatest as the results have room for.
inline Values in_order(const Call& call, Value input, int64_t dim, bool largest) {
  const Value x = at_least_1d(input);
  const int64_t axis = wrap_axis(dim, x.rank());
  const Dim count = input.rank() == 0 ? 1 : call.result().shape[axis];
  return picked(call, x, top_k(x, axis, count, largest), axis);
}

// Picks from each slice the element whose rank `choose` finds in the sorted slice.
template <class Choose>
Values by_rank(const Call& call, Value input, int64_t dim, const Choose& choose) {
  const Value x = at_least_1d(input);
  const int64_t axis = wrap_axis(dim, x.rank());
  const Value order = top_k(x, axis, x.size(axis), /*largest=*/false);
  Shape one = x.shape();
  one[axis] = 1;
  const Value rank = expand(choose(gather_elements(x, order, axis), axis), one);
  return picked(call, x, gather_elements(order, rank, axis), axis);
}

inline Values kth_least(const Call& call, Value x, const Dim& k, int64_t dim) {
  return by_rank(call, x, dim, [&](Value, int64_t) { return call.builder().size(k - 1); });
}

// NaNs sort last. Unless they are ignored, the first of them is the median.
inline Values median(const Call& call, Value x, int64_t dim, bool ignore_nan) {
  return by_rank(call, x, dim, [&](Value sorted, int64_t axis) {
    const Value numbers = sum(cast(sorted == sorted, DType::Int64), {axis});
    const Value middle = maximum(numbers - 1, 0) / 2;
    return ignore_nan ? middle
                      : where(numbers < size_like(numbers, sorted.size(axis)), numbers, middle);
  });
}

// The end of the first of the longest runs.
inline Values most_frequent(const Call& call, Value x, int64_t dim) {
  return by_rank(call, x, dim, [&](Value sorted, int64_t axis) {
    const Value steps = iota(call.builder(), sorted.size(axis));
    const Value positions = along_axis(steps, axis, sorted.rank());
    const Value continues = sorted == gather(sorted, maximum(steps - 1, 0), axis);
    const Value starts = running(where(continues, 0, positions), axis,
                                 [](Value a, Value b) { return maximum(a, b); });
    return reduce(Op::ArgMax, positions - starts, {axis});
  });
}

// A binary search along the last axis, for the first element that `is_before` rejects. It takes a
// step for each bit of the axis's size, so it must know a bound on that size.
template <class IsBefore>
Value partition_point(Value sequence, const Shape& shape, const IsBefore& is_before) {
  Builder& g = sequence.builder();
  Value begin = full(g, {DType::Int64, shape}, 0);
  Value end = expand(g.size(sequence.size(-1)), shape);
  for (int64_t left = upper_bound(sequence.size(-1)); left > 0; left /= 2) {
    const Value middle = (begin + end) / 2;
    const Value safe = minimum(middle, g.size(sequence.size(-1) - 1));
    const Value probe = sequence.rank() == 1 ? gather(sequence, safe, 0)
                                             : gather_elements(sequence, safe, sequence.rank() - 1);
    const Value go_right = (begin < end) & is_before(probe);
    begin = where(go_right, middle + 1, begin);
    end = where(go_right, end, middle);
  }
  return begin;
}

inline Value search_sorted(const Call& call, Value sequence, Value values, bool right,
                           const std::optional<Value>& sorter) {
  if (sorter) {
    const Check check = call.check(Check::Kind::Runtime, "sorter index out of range");
    sequence = gather_elements(sequence, checked_index(*sorter, sequence.size(-1), check),
                               sequence.rank() - 1);
  }
  // These are the comparisons that put NaN where PyTorch does.
  return partition_point(sequence, values.shape(),
                         [&](Value probe) { return ~(right ? probe > values : probe >= values); });
}

inline Value is_among(Value elements, Value test_elements, bool invert) {
  constexpr int64_t kMostToCompare = 64;
  const Value candidates = flatten(test_elements);
  const Dim& count = candidates.size(0);
  if (!has_value(count) || !reaches(count, kMostToCompare + 1)) {
    const int64_t last = elements.rank();
    return reshape(any(unsqueeze(elements, last) == candidates, {last}) ^ invert, elements.shape());
  }
  const Value sorted = gather(candidates, top_k(candidates, 0, count, /*largest=*/false), 0);
  const Value at =
      partition_point(sorted, elements.shape(), [&](Value probe) { return probe < elements; });
  return (gather(sorted, within(at, count), 0) == elements) ^ invert;
}

// Equal bounds stand for those of the data, and if those are equal too they move apart by 1.
// Integers are taken as on a GPU, where their bounds are cut to integers too.
inline Value histogram(const Call& call, Value input, Value given_low, Value given_high) {
  const bool is_whole = !is_floating(input.dtype());
  if (is_whole) {
    given_low = cast(given_low, DType::Int64);
    given_high = cast(given_high, DType::Int64);
  }
  const Value x = flatten(is_whole ? cast(input, DType::Float64) : widen(input));
  const Value from_data = cast(given_low, x.dtype()) == cast(given_high, x.dtype());
  const Value least = where(from_data, reduce(Op::ReduceMin, x, {0}), cast(given_low, x.dtype()));
  const Value greatest =
      where(from_data, reduce(Op::ReduceMax, x, {0}), cast(given_high, x.dtype()));
  const Value is_finite = (abs(least) < kInfinity) & (abs(greatest) < kInfinity);
  const Value margin = guard(is_finite, cast(least == greatest, x.dtype()), 0,
                             call.check(Check::Kind::Runtime, "the range is not finite"));
  const Value low = least - margin;
  const Value high = greatest + margin;
  const Dim& bins = call.result().shape[0];
  const Value bin = within(cast((x - low) * size_like(x, bins) / (high - low), DType::Int64), bins);
  const Value counted = cast((x >= low) & (x <= high), DType::Int64);
  return scatter_add(full(call.builder(), {DType::Int64, {bins}}, 0), bin, counted, 0);
}

}  // namespace torch_ort::aten_ops
