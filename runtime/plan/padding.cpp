#include "runtime/plan/padding.h"

#include <algorithm>

#include "runtime/graph/ops.h"

namespace torch_ort::runtime::plan {
namespace {

using namespace graph;

// With less, the copies would cost more than the product gains.
constexpr int64_t kShortestSide = 256;
constexpr int64_t kFewestProducts = int64_t{1} << 28;

int64_t aligned(int64_t size) { return (size + 7) / 8 * 8; }
bool is_transposed(Value x) { return x.node().op == Op::Transpose; }

// A gather, so that one kernel computes the value and stores it in vectors. A matrix and its
// transpose share a copy.
Value pad(Value x, int64_t axis, int64_t size) {
  const int64_t own = x.size(axis).number();
  if (own == size) return x;
  if (is_transposed(x)) return swap_axes(pad(x.input(0), 1 - axis, size), 0, 1);
  const Value positions = iota(x.builder(), size);
  const Value last = x.builder().size(own - 1);
  return where(along_axis(positions <= last, axis, x.rank()),
               gather(x, minimum(positions, last), axis), 0);
}

}  // namespace

std::optional<Value> pad_product(Builder& g, const Node& node, const Values& inputs) {
  if ((node.op != Op::MatMul && node.op != Op::Gemm) || !is_half(node.type.dtype) ||
      node.type.shape.size() != 2) {
    return std::nullopt;
  }
  const Value a = inputs[0];
  const Value b = inputs[1];
  const Ints sizes = to_ints({a.size(0), a.size(1), b.size(1)});
  if (std::ranges::min(sizes) < kShortestSide || sizes[0] * sizes[1] * sizes[2] < kFewestProducts) {
    return std::nullopt;
  }
  // Only an axis that is contiguous in some matrix matters.
  const int64_t rows = is_transposed(a) ? aligned(sizes[0]) : sizes[0];
  const int64_t inner = is_transposed(a) && !is_transposed(b) ? sizes[1] : aligned(sizes[1]);
  const int64_t columns = aligned(sizes[2]);
  if (sizes == Ints{rows, inner, columns}) return std::nullopt;

  Values operands{pad(pad(a, 0, rows), 1, inner), pad(pad(b, 0, inner), 1, columns)};
  if (node.op == Op::Gemm) {
    if (inputs[2].shape() != Shape{sizes[2]}) return std::nullopt;
    operands.push_back(pad(inputs[2], 0, columns));
  }
  const Value padded = g.add(node.op, operands, {node.type.dtype, {rows, columns}});
  return slice(padded, {0, 0}, node.type.shape, {1, 1});
}

}  // namespace torch_ort::runtime::plan
