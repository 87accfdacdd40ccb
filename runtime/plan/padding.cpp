#include "runtime/plan/padding.h"

#include <algorithm>

#include "runtime/graph/ops.h"
#include "runtime/graph/size_queries.h"
#include "runtime/plan/splitting.h"

namespace torch_ort::runtime::plan {
namespace {

using namespace graph;

// With less, the copies would cost more than the product gains.
constexpr int64_t kShortestSide = 256;
constexpr int64_t kFewestProducts = int64_t{1} << 28;

Dim aligned(const Dim& size) { return always_divides(8, size) ? size : divide_up(size, 8) * 8; }
bool is_transposed(Value x) { return x.node().op == Op::Transpose; }

// A matrix and its transpose share a copy.
Value pad(Value x, int64_t axis, const Dim& size) {
  if (always_equal(x.size(axis), size)) return x;
  if (is_transposed(x)) return swap_axes(pad(x.input(0), 1 - axis, size), 0, 1);
  return lengthen(x, axis, size, 0);
}

}  // namespace

std::optional<Value> pad_product(Builder& g, const Node& node, const Values& inputs) {
  if ((node.op != Op::MatMul && node.op != Op::Gemm) || !is_half(node.type.dtype) ||
      node.type.shape.size() != 2) {
    return std::nullopt;
  }
  const Value a = inputs[0];
  const Value b = inputs[1];
  const Shape sizes{a.size(0), a.size(1), b.size(1)};
  const auto is_long = [](const Dim& size) { return reaches(size, kShortestSide); };
  // Only an axis that is contiguous in some matrix matters.
  const Dim rows = is_transposed(a) ? aligned(sizes[0]) : sizes[0];
  const Dim inner = is_transposed(a) && !is_transposed(b) ? sizes[1] : aligned(sizes[1]);
  const Dim columns = aligned(sizes[2]);
  if (always_equal(sizes, Shape{rows, inner, columns}) || !std::ranges::all_of(sizes, is_long) ||
      !reaches(product(sizes), kFewestProducts)) {
    return std::nullopt;
  }

  Values operands{pad(pad(a, 0, rows), 1, inner), pad(pad(b, 0, inner), 1, columns)};
  if (node.op == Op::Gemm) {
    if (inputs[2].shape() != Shape{sizes[2]}) return std::nullopt;
    operands.push_back(pad(inputs[2], 0, columns));
  }
  const Value padded = g.add(node.op, operands, {node.type.dtype, {rows, columns}});
  return slice(padded, {0, 0}, node.type.shape, {1, 1});
}

}  // namespace torch_ort::runtime::plan
