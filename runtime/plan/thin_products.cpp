#include "runtime/plan/thin_products.h"

#include "runtime/graph/ops.h"
#include "runtime/graph/size_queries.h"
#include "runtime/plan/anchors.h"
#include "runtime/plan/folded_norms.h"
#include "runtime/plan/own_products.h"
#include "runtime/plan/splitting.h"
#include "runtime/plan/views.h"

namespace torch_ort::runtime::plan {
namespace {

using namespace graph;

// Each row reads the other operand again, from the cache. With more rows than this, arithmetic
// would be the limit. An operand that a library call would need widened first allows for more.
constexpr int64_t kMostRows = 4;
constexpr int64_t kMostRowsIfWidened = 8;

bool is_widened(Value x) {
  if (kind_of(x.node().op) == OpKind::View) return is_widened(x.input(0));
  if (kind_of(x.node().op) != OpKind::Elementwise) return false;
  const Value first = x.input(0);
  if (x.node().op == Op::Cast && info(first.dtype()).bytes == 1) return true;
  return guess(first.numel()) == guess(x.numel()) && first.rank() == 2 && is_widened(first);
}

// The strides that a value will most likely be read with.
Shape likely_strides(Value x) {
  const Node& node = x.node();
  const bool picks_slices = node.op == Op::Gather && x.input(1).rank() == 1;
  if (node.op == Op::Cast || picks_slices) return likely_strides(x.input(0));
  if (kind_of(node.op) == OpKind::View) {
    const Value whole = x.input(0);
    if (const auto view = view_of(node, whole.shape(), {.strides = likely_strides(whole)})) {
      return view->strides;
    }
  }
  return contiguous_strides(x.shape());
}

// The axes of the products follow the memory of `wide`, which tells how to split their sum.
Value sum_products(Value thin, Value wide, const Target& target) {
  const Shape strides = likely_strides(wide);
  const bool by_rows = wide.size(-1) == 1 || guess(strides.end()[-2]) < guess(strides.back());
  const int64_t last = wide.rank() - 1;
  const Value other = widen(by_rows ? swap_axes(wide, last - 1, last) : wide);
  std::optional<Value> rows;
  if (target.folds_norms && by_rows) rows = fold_norm(thin, other);
  if (!rows) rows = unsqueeze(widen(computed_once(thin)), by_rows ? thin.rank() - 1 : thin.rank());
  const Value products = *rows * unsqueeze(other, last - 1);
  Value total = sum(products, {products.rank() - (by_rows ? 1 : 2)});
  if (target.splits_reductions && total.id() != products.id()) {
    total = split_reduction(total.builder(), total.node(), {products}).value_or(total);
  }
  Shape shape(products.shape().begin(), products.shape().end() - 2);
  shape.push_back(wide.size(-1));
  return reshape(total, shape);
}

Value transposed(Value x) { return swap_axes(x, x.rank() - 2, x.rank() - 1); }

}  // namespace

std::optional<Value> reduce_thin_product(const Node& node, const Values& inputs,
                                         const Target& target) {
  if (node.op != Op::MatMul && node.op != Op::Gemm) return std::nullopt;
  if (node.find(kPacked) != nullptr) return std::nullopt;
  const Value a = inputs[0];
  const Value b = inputs[1];
  const auto is_thin = [&](const Dim& rows, Value other) {
    return target.reduces_thin_products &&
           always_at_most(rows, is_widened(other) ? kMostRowsIfWidened : kMostRows);
  };
  std::optional<Value> total;
  if (is_thin(a.size(-2), b) || !is_floating(node.type.dtype)) {
    total = sum_products(a, b, target);
  } else if (is_thin(b.size(-1), a)) {
    total = transposed(sum_products(transposed(b), transposed(a), target));
  } else {
    return std::nullopt;
  }
  return cast(node.op == Op::Gemm ? *total + widen(inputs[2]) : *total, node.type.dtype);
}

}  // namespace torch_ort::runtime::plan
