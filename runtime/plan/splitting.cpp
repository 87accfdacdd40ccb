#include "runtime/plan/splitting.h"

#include <algorithm>
#include <utility>

#include "runtime/graph/ops.h"
#include "runtime/graph/size_queries.h"

namespace torch_ort::runtime::plan {
namespace {

using namespace graph;

// One block reduces each row, so a few long rows would leave most of a GPU idle.
int64_t count_pieces(const Node& node, Value x) {
  constexpr int64_t kMostPieces = 512;
  constexpr int64_t kFewRows = 16;
  const Ints& axes = node.attribute<Ints>("axes");
  const Dim rows = numel(node.type);
  const Dim length = product(permuted(x.shape(), axes));
  // In a column reduction, which this is then likely to be, a block takes many rows.
  const bool by_columns = axes != axis_range(x.rank() - std::ssize(axes), x.rank());
  const int64_t most_rows = by_columns ? 1 << 16 : 1 << 14;
  const int64_t shortest_piece = by_columns ? 64 : 2048;
  int64_t fewest = by_columns ? 8 : 4;
  // A long last axis is the case of softmax and its kin, which are better off in one kernel
  // unless their rows are few.
  if (!by_columns && axes.size() == 1) fewest = guess(rows) <= kFewRows ? 32 : 128;
  if (!reaches(length, fewest * shortest_piece) || (by_columns && !reaches(x.numel(), 1 << 18))) {
    return 1;
  }
  const int64_t pieces =
      std::min({kMostPieces, most_rows / guess(rows), guess(length) / shortest_piece});
  return pieces >= fewest && !reaches(rows * pieces, most_rows + 1) ? pieces : 1;
}

// The extremes take the last element again.
std::optional<Number> neutral_element(Op op) {
  if (op != Op::ReduceSum && op != Op::ReduceProd) return std::nullopt;
  return op == Op::ReduceSum ? 0 : 1;
}

int64_t largest_divisor(int64_t number, int64_t limit) {
  int64_t divisor = std::min(number, limit);
  while (number % divisor != 0) --divisor;
  return divisor;
}

// An ArgMax or ArgMin over `axis`, which counts the pieces, and the next, which is within them.
Value index_in_pieces(Op op, Value x, int64_t axis) {
  const Op extreme = op == Op::ArgMax ? Op::ReduceMax : Op::ReduceMin;
  const Value of_pieces = reduce(extreme, x, {axis + 1});
  const Value length = x.builder().size(x.size(axis + 1));
  const Value indices =
      reduce(op, x, {axis + 1}) + coordinates(x.builder(), of_pieces.shape(), axis) * length;
  const Value wins = (of_pieces == reduce(extreme, of_pieces, {axis})) | (of_pieces != of_pieces);
  return reduce(Op::ReduceMin, where(wins, indices, highest(DType::Int64)), {axis});
}

}  // namespace

Value lengthen(Value x, int64_t axis, const Dim& size, std::optional<Number> filling) {
  if (always_equal(x.size(axis), size)) return x;
  const Value positions = iota(x.builder(), size);
  const Value last = x.builder().size(x.size(axis) - 1);
  const Value repeated = gather(x, minimum(positions, last), axis);
  if (!filling) return repeated;
  return where(along_axis(positions <= last, axis, x.rank()), repeated, *filling);
}

// The reduced axes are cut, from the outermost inward, into pieces that the first stage keeps.
std::optional<Value> split_reduction(Builder& /*g*/, const Node& node, const Values& inputs) {
  if (kind_of(node.op) != OpKind::Reduction) return std::nullopt;
  const bool finds_index = node.op == Op::ArgMax || node.op == Op::ArgMin;
  const Ints& axes = node.attribute<Ints>("axes");
  if (finds_index && axes.size() != 1) return std::nullopt;
  Value x = inputs[0];
  int64_t pieces = count_pieces(node, x);
  if (pieces == 1) return std::nullopt;

  Shape shape;
  Ints first;
  Ints second;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const Dim size = x.size(axis);
    if (node.type.shape[axis] == size) {
      shape.push_back(size);
      continue;
    }
    second.push_back(std::ssize(shape));
    first.push_back(std::ssize(shape) + 1);
    if (pieces == 1) {
      shape.insert(shape.end(), {1, size});
    } else if (!reaches(size, pieces + 1)) {
      shape.insert(shape.end(), {size, 1});
      pieces /= guess(size);
    } else if (const auto fixed = steady(size);
               fixed && 4 * largest_divisor(*fixed, pieces) > pieces) {
      const int64_t outer = largest_divisor(*fixed, std::exchange(pieces, 1));
      shape.insert(shape.end(), {outer, *fixed / outer});
    } else {
      // A size that moves has no divisor to rely on, and a prime has none at all.
      shape.insert(shape.end(), {pieces, max(divide_up(size, pieces), 2)});
      x = lengthen(x, axis, shape.back() * std::exchange(pieces, 1), neutral_element(node.op));
    }
  }
  if (finds_index)
    return reshape(index_in_pieces(node.op, reshape(x, shape), axes[0]), node.type.shape);
  return reshape(reduce(node.op, reduce(node.op, reshape(x, shape), first), second),
                 node.type.shape);
}

}  // namespace torch_ort::runtime::plan
