#include "runtime/plan/folded_norms.h"

#include <algorithm>
#include <map>
#include <set>

#include "runtime/graph/ops.h"
#include "runtime/graph/size_queries.h"

namespace torch_ort::runtime::plan {
namespace {

using namespace graph;

constexpr size_t kMostNodes = 96;
constexpr int64_t kLongestRow = 8192;

// Whether the value is one number, or has the row's elements along its last axis.
bool is_row_or_number(Value x, const Dim& length) {
  return x.numel() == 1 || (always_equal(x.size(-1), length) && always_equal(x.numel(), length));
}

bool is_foldable(Value x, const Dim& length) {
  const Node& node = x.node();
  if (node.op == Op::Guard) return false;
  const bool sums_row = node.op == Op::ReduceSum && x.numel() == 1;
  if (!sums_row && kind_of(node.op) != OpKind::Elementwise && node.op != Op::Reshape) return false;
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    if (!is_row_or_number(x.input(i), length)) return false;
  }
  return is_row_or_number(x, length);
}

// The nodes that lead to `row` and were recorded since the last product or other call before it.
std::set<ValueId> find_recent(Value row, const Dim& length) {
  std::set<ValueId> recent;
  std::set<ValueId> pending{row.id()};
  while (!pending.empty() && recent.size() < kMostNodes) {
    const Value x(row.builder(), pending.extract(std::prev(pending.end())).value());
    const OpKind kind = kind_of(x.node().op);
    if (is_foldable(x, length)) {
      recent.insert(x.id());
      pending.insert(x.node().inputs.begin(), x.node().inputs.end());
    } else if (kind == OpKind::Reduction || kind == OpKind::Library || kind == OpKind::Function) {
      break;
    }
  }
  return recent;
}

}  // namespace

std::optional<Value> fold_norm(Value row, Value weight) {
  const Dim& length = row.size(-1);
  if (!always_equal(row.numel(), length) ||
      !always_equal(weight.numel(), weight.size(-2) * length) ||
      !always_at_most(length, kLongestRow)) {
    return std::nullopt;
  }
  Builder& g = row.builder();
  const Shape plane{weight.size(-2), length};
  std::map<ValueId, Value> folded;  // the sums, and what depends on them
  const auto operand = [&](Value x) {
    const auto found = folded.find(x.id());
    if (found != folded.end()) return found->second;
    return x.rank() == 0 ? x : reshape(x, {1, x.numel()});
  };
  for (const ValueId id : find_recent(row, length)) {
    const Value x(g, id);
    const Node& node = x.node();
    if (node.op == Op::ReduceSum) {
      folded.emplace(id, sum(expand(operand(x.input(0)), plane), {1}));
      continue;
    }
    if (std::ranges::none_of(node.inputs, [&](ValueId input) { return folded.contains(input); }))
      continue;
    Values operands;
    Shape shape;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      shape = broadcast_shapes(shape, operands.emplace_back(operand(x.input(i))).shape());
    }
    const bool passes_on = node.op == Op::Reshape || node.op == Op::Identity;
    folded.emplace(id, passes_on ? operands[0]
                                 : g.add(node.op, operands, {x.dtype(), shape}, node.attributes));
  }
  if (!folded.contains(row.id())) return std::nullopt;
  Shape shape(row.rank() - 1, 1);
  shape.insert(shape.end(), plane.begin(), plane.end());
  return reshape(expand(widen(folded.at(row.id())), plane), shape);
}

}  // namespace torch_ort::runtime::plan
