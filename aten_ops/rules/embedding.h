#pragma once

#include "aten_ops/rules/reduction.h"
#include "aten_ops/rules/scatter.h"
#include "runtime/graph/bags.h"

namespace torch_ort::aten_ops {

inline Value checked_rows(const Call& call, Value indices, const Dim& count) {
  return checked_index(flatten(indices), count,
                       call.check(Check::Kind::Index, "index out of range in self"));
}

inline Value embedding_backward(const Call& call, Value grad, Value indices, const Dim& padding,
                                bool by_frequency) {
  const Shape& shape = call.result().shape;
  const Value rows = unsqueeze(checked_rows(call, indices, shape[0]), 1);
  const Value updates =
      where(rows == call.builder().size(padding), 0, reshape(grad, {rows.numel(), shape[1]}));
  const Value zeros = full(call.builder(), {compute_type(grad.dtype()), shape}, 0);
  const Value sums = scatter_add(zeros, rows, widen(updates), 0);
  if (!by_frequency) return sums;
  const Value counts = scatter_add(full(call.builder(), {DType::Int64, {shape[0], 1}}, 0), rows,
                                   full(call.builder(), rows.type(), 1), 0);
  return sums / cast(maximum(counts, 1), sums.dtype());
}

inline Value renorm_rows(const Call& call, Value weight, Value indices, double limit,
                         double order) {
  Builder& g = call.builder();
  const Check check = call.check(Check::Kind::Index, "index out of range in self");
  const Value rows = wrapped_index(flatten(indices), weight.size(0), check);
  const Value limited = renorm(gather(weight, rows, 0), g.constant(DType::Float64, order), 0,
                               g.constant(DType::Float64, limit));
  return scatter(weight, unsqueeze(rows, 1), cast(limited, weight.dtype()), 0);
}

inline Value checked_starts(const Call& call, Value given_offsets, const Dim& count) {
  Builder& g = call.builder();
  const Value offsets = cast(given_offsets, DType::Int64);
  const Value steps = iota(g, offsets.size(0));
  const Value in_order =
      where(steps == 0, offsets == 0, offsets >= gather(offsets, maximum(steps - 1, 0), 0));
  return guard(in_order & (offsets >= 0) & (offsets <= g.size(count)), offsets, 0,
               call.check(Check::Kind::Runtime,
                          "offsets must start at 0, and rise to at most the input's length"));
}

// The modes are sum, mean and max. After the bags come the bag of each index, the size of each bag,
// and the row that each maximum came from.
inline Values embedding_bag(const Call& call, Value weight, Value indices, Value offsets,
                            int64_t mode, const std::optional<Value>& scales, int64_t padding) {
  Builder& g = call.builder();
  const Dim& bag_count = call.result().shape[0];
  const Value rows = checked_rows(call, indices, weight.size(0));
  const Value starts = checked_starts(call, offsets, rows.size(0));
  const Value bags = bags_of(starts, rows.size(0));
  // What belongs to no bag goes to a spare one.
  const Value slots = unsqueeze(where(rows == padding, g.size(bag_count), bags), 1);
  const auto collect = [&](Value x, const std::string& how) {
    const Value zeros = full(g, {x.dtype(), {bag_count + 1, x.size(1)}}, 0);
    return combine_at(zeros, slots, x, 0, {how, /*include_self=*/how == "add"});
  };
  const auto without_spare = [&](Value x) { return narrow(x, 0, 0, bag_count); };
  const Value ends = concat({starts, reshape(g.size(rows.size(0)), {1})}, 0);
  const Value sizes = padding < 0
                          ? narrow(ends, 0, 1, bag_count) - without_spare(starts)
                          : flatten(without_spare(collect(full(g, slots.type(), 1), "add")));
  Value vectors = widen(gather(weight, rows, 0));
  if (scales) vectors = vectors * unsqueeze(widen(*scales), 1);
  if (mode != 2) {
    const Value sums = without_spare(padding >= 0 ? collect(vectors, "add")
                                                  : bag_sums(weight, rows, starts, scales));
    return {mode == 0 ? sums : sums / cast(unsqueeze(maximum(sizes, 1), 1), sums.dtype()), bags,
            sizes, sizes};
  }
  if (rows.size(0) == 0) {
    return {full(g, call.result(), 0), bags, sizes,
            full(g, {DType::Int64, call.result().shape}, 0)};
  }
  const Value peaks = collect(vectors, "amax");
  const Value is_peak = vectors == gather(peaks, flatten(slots), 0);
  const Value first = collect(
      where(is_peak, unsqueeze(iota(g, rows.size(0)), 1), g.size(rows.size(0) - 1)), "amin");
  return {without_spare(peaks), bags, sizes, gather(rows, without_spare(first), 0)};
}

// The gradient of each index's bag, or zeros for an index that is in none.
inline Value gradients_by_index(const Call& call, Value grad, Value rows, Value offsets,
                                int64_t padding) {
  const Value last = call.builder().size(grad.size(0) - 1);
  const Value bags = bags_of(checked_starts(call, offsets, rows.size(0)), rows.size(0));
  return where(unsqueeze((rows == padding) | (bags > last), 1), 0,
               gather(grad, minimum(bags, last), 0));
}

inline Value bag_backward(const Call& call, Value grad, Value indices, Value offsets, Value sizes,
                          Value peaks, int64_t mode, const std::optional<Value>& scales,
                          int64_t padding) {
  const Shape& shape = call.result().shape;
  const Value zeros = full(call.builder(), {compute_type(grad.dtype()), shape}, 0);
  const auto counts = [&] { return unsqueeze(narrow(sizes, 0, 0, grad.size(0)), 1); };
  Value updates = widen(grad);
  if (mode == 2) {
    const Value rows = checked_rows(call, where(counts() == 0, 0, peaks), shape[0]);
    return scatter_add(zeros, reshape(rows, grad.shape()), where(counts() == 0, 0, updates), 0);
  }
  if (mode == 1) updates = updates / cast(maximum(counts(), 1), updates.dtype());
  const Value rows = checked_rows(call, indices, shape[0]);
  updates = gradients_by_index(call, updates, rows, offsets, padding);
  if (scales)
    updates = where(unsqueeze(rows == padding, 1), 0, updates * unsqueeze(widen(*scales), 1));
  return scatter_add(zeros, unsqueeze(rows, 1), updates, 0);
}

inline Value bag_scales_backward(const Call& call, Value grad, Value weight, Value indices,
                                 Value offsets, int64_t padding) {
  const Value rows = checked_rows(call, indices, weight.size(0));
  const Value terms = gradients_by_index(call, widen(grad), rows, offsets, padding) *
                      widen(gather(weight, rows, 0));
  return where(rows == padding, 0, flatten(sum(terms, {1})));
}

}  // namespace torch_ort::aten_ops
