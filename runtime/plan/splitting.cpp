#include "runtime/plan/splitting.h"

#include <algorithm>

#include "runtime/graph/ops.h"

namespace torch_ort::runtime::plan {
namespace {

using namespace graph;

// One block reduces each row, so a few long rows would leave most of a GPU idle.
int64_t count_pieces(const Node& node, Value x) {
  constexpr int64_t kMostPieces = 512;
  const Ints& axes = node.attribute<Ints>("axes");
  const int64_t rows = element_count(node.type);
  const int64_t length = element_count(x.type()) / rows;
  if (axes != axis_range(x.rank() - std::ssize(axes), x.rank())) {
    // This is likely to be a column reduction, in which a block takes many rows.
    const int64_t pieces = std::min({kMostPieces, (1 << 16) / rows, length / 64});
    return pieces >= 8 && rows * length >= 1 << 18 ? pieces : 1;
  }
  // A long last axis is the case of softmax and its kin, which are better off in one kernel.
  const int64_t pieces = std::min({kMostPieces, (1 << 14) / rows, length / 2048});
  return pieces >= (axes.size() == 1 ? 128 : 4) ? pieces : 1;
}

int64_t largest_divisor(int64_t number, int64_t limit) {
  int64_t divisor = std::min(number, limit);
  while (number % divisor != 0) --divisor;
  return divisor;
}

}  // namespace

// The reduced axes are cut, from the outermost inward, into pieces that the first stage keeps.
std::optional<Value> split_reduction(Builder& /*g*/, const Node& node, const Values& inputs) {
  if (kind_of(node.op) != OpKind::Reduction || node.op == Op::ArgMax || node.op == Op::ArgMin) {
    return std::nullopt;
  }
  const Value x = inputs[0];
  int64_t pieces = count_pieces(node, x);
  if (pieces == 1) return std::nullopt;

  Shape shape;
  Ints first;
  Ints second;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const int64_t size = x.size(axis).number();
    if (node.type.shape[axis] == size) {
      shape.emplace_back(size);
      continue;
    }
    const int64_t outer = largest_divisor(size, pieces);
    pieces = outer == size ? pieces / outer : 1;
    second.push_back(std::ssize(shape));
    first.push_back(std::ssize(shape) + 1);
    shape.insert(shape.end(), {outer, size / outer});
  }
  return reshape(reduce(node.op, reduce(node.op, reshape(x, shape), first), second),
                 node.type.shape);
}

}  // namespace torch_ort::runtime::plan
