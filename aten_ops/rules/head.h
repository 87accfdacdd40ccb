#pragma once

// A language model's head with its cross entropy and their gradients, by blocks of rows, so that
// the logits are never whole. Only rows whose target is not ignored are computed.

#include "aten_ops/rules/loss.h"
#include "runtime/graph/size_queries.h"
#include "runtime/plan/splitting.h"

namespace torch_ort::aten_ops {

class HeadBlocks {
 public:
  // The logits are the product times `scale`. Unless `cap` is 0, they are `cap` times the tanh of
  // that.
  HeadBlocks(Value weight, std::optional<Value> bias, double smoothing, double scale, double cap)
      : classes_(weight.size(0)),
        // cuBLAS's fast kernels for half types need rows that are whole vectors.
        weight_(padded(weight, is_half(weight.dtype()) ? divide_up(classes_, 8) * 8 : classes_)),
        bias_(bias ? std::optional(padded(*bias, weight_.size(0))) : std::nullopt),
        smoothing_(smoothing),
        scale_(scale),
        cap_(cap) {}

  // The sum of a block's losses, and its gradients of `hidden`, the weight and the bias, in
  // float32. `targets` and `is_live` are columns.
  Values operator()(Value hidden, Value targets, Value is_live) const {
    Builder& g = hidden.builder();
    const Value columns = swap_axes(weight_, 0, 1);
    const Value product = bias_ ? g.add(Op::Gemm, {hidden, columns, *bias_},
                                        {hidden.dtype(), {hidden.size(0), columns.size(1)}})
                                : matmul(hidden, columns);
    const Value logits = logits_of(product);
    const Value shifted = of_classes(logits, -kInfinity);
    const Value peak = reduce(Op::ReduceMax, shifted, {1});
    const Value powers = exp(shifted - peak);
    const Value total = sum(powers, {1});
    const Value is_target = coordinates(g, product.shape(), 1) == targets;
    Value expected = logits_of(gather_elements(product, targets, 1)) - peak;
    Value slopes =
        powers * (1 / total) - where(is_target, g.constant(logits.dtype(), 1 - smoothing_), 0);
    if (smoothing_ != 0) {
      const Value share = smoothing_ / size_like(logits, classes_);
      expected = (1 - smoothing_) * expected + share * sum(of_classes(logits - peak, 0), {1});
      slopes = of_classes(slopes - share, 0);
    }
    if (cap_ != 0) slopes = slopes * (cap_ - logits * logits * (1 / cap_));
    // Most probabilities would be subnormal in float16, and their sums must not be rounded to it.
    const bool is_float16 = hidden.dtype() == DType::Float16;
    const double boost = is_float16 ? 1024 / std::abs(scale_ * (cap_ != 0 ? cap_ : 1)) : 1;
    const Value gradient = cast(where(is_live, slopes * (scale_ * boost), 0), hidden.dtype());
    const auto multiply = [&](Value a, Value b) {
      return (is_float16 ? matmul(widen(a), widen(b)) : widen(matmul(a, b))) * (1 / boost);
    };
    return {sum_all(where(is_live, log(total) - expected, 0)), multiply(gradient, weight_),
            narrow(multiply(swap_axes(gradient, 0, 1), hidden), 0, 0, classes_),
            narrow(flatten(sum(widen(gradient), {0})), 0, 0, classes_) * (1 / boost)};
  }

 private:
  static Value padded(Value x, const Dim& rows) {
    return runtime::plan::lengthen(x, 0, rows, std::nullopt);
  }

  Value logits_of(Value product) const {
    const Value scaled = widen(product) * scale_;
    return cap_ == 0 ? scaled : cap_ * tanh(scaled);
  }

  Value of_classes(Value x, double in_padding) const {
    if (always_equal(classes_, weight_.size(0))) return x;
    return where(coordinates(x.builder(), x.shape(), 1) < x.builder().size(classes_), x,
                 in_padding);
  }

  Dim classes_;
  Value weight_;
  std::optional<Value> bias_;
  double smoothing_;
  double scale_;
  double cap_;
};

// The blocks must have room for all the rows that are not ignored.
inline Values head_loss(const Call& call, Value hidden, const HeadBlocks& head, Value target,
                        const Dim& classes, const Dim& ignore_index, int64_t blocks,
                        const Dim& block_rows) {
  Builder& g = call.builder();
  const Value is_live = target != g.size(ignore_index);
  const Value targets = checked_index(where(is_live, target, 0), classes,
                                      call.check(Check::Kind::Index, "Target is out of bounds"));
  // Each live row has a slot in the blocks, and the others share one past them.
  const Dim slots = block_rows * blocks;
  const Value slot_of_row =
      where(is_live, within(cumsum(cast(is_live, DType::Int64), 0) - 1, slots), g.size(slots));
  const Value row_in_slot =
      scatter(full(g, {DType::Int64, {slots + 1}}, -1), slot_of_row, iota(g, target.size(0)), 0);
  Values sums;
  Values to_hidden;
  for (int64_t block = 0; block < blocks; ++block) {
    const Value rows = narrow(row_in_slot, 0, block_rows * block, block_rows);
    const Value is_filled = unsqueeze(rows >= 0, 1);
    const Value found = maximum(rows, 0);
    Values own = head(where(is_filled, gather(hidden, found, 0), 0),
                      unsqueeze(gather(targets, found, 0), 1), is_filled);
    to_hidden.push_back(own[1]);
    for (const size_t i : {0, 2, 3}) own[i] = block == 0 ? own[i] : sums[i] + own[i];
    sums = std::move(own);
  }
  sums[1] =
      where(unsqueeze(is_live, 1), gather(concat(to_hidden, 0), within(slot_of_row, slots), 0), 0);
  return sums;
}

}  // namespace torch_ort::aten_ops
