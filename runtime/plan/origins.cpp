#include "runtime/plan/origins.h"

#include <algorithm>

#include "runtime/graph/size_queries.h"

namespace torch_ort::runtime::plan {
namespace {

using namespace graph;

bool only_moves(Op op) {
  return kind_of(op) == OpKind::View || op == Op::Identity || is_assembly(op);
}

// For each element, relative to an addition.
double cost_of(Op op) {
  switch (op) {
    case Op::Philox: return 16;
    case Op::Exp:
    case Op::Log:
    case Op::Sin:
    case Op::Cos:
    case Op::Atan:
    case Op::Tanh:
    case Op::Erf:
    case Op::Pow: return 8;
    case Op::Div:
    case Op::Mod:
    case Op::Sqrt:
    case Op::Gather:
    case Op::GatherElements: return 4;
    default: return kind_of(op) == OpKind::Reduction ? 4 : only_moves(op) ? 0 : 1;
  }
}

class OriginFinder {
 public:
  OriginFinder(const PlannedGraph& planned, int group)
      : graph_(planned.graph), fusion_(planned.fusion), group_(group) {}

  void visit(ValueId id) {
    if (std::ranges::find(seen_, id) != seen_.end()) return;
    seen_.push_back(id);
    const Node& node = graph_[id];
    const int group = fusion_.group_of[id];
    if (node.op == Op::Input || (group != Fusion::kNoGroup && group != group_)) {
      if (node.origin != kNoOp) loaded_from_ = node.origin;
      return;
    }
    add(node);
    for (const ValueId input : node.inputs) visit(input);
  }

  void add(const Node& node) {
    computes_ = computes_ || !only_moves(node.op);
    if (node.origin == kNoOp) return;
    auto entry = std::ranges::find(entries_, node.origin, [](auto& e) { return e.op.index; });
    if (entry == entries_.end()) entry = entries_.insert(entry, {{node.origin}});
    const Node& widest = kind_of(node.op) == OpKind::Reduction ? graph_[node.inputs[0]] : node;
    double cost = cost_of(node.op);
    for (const Dim& size : widest.type.shape) cost *= static_cast<double>(guess(size));
    entry->cost += cost;
    if (sums_products(node)) entry->op.summed_products.push_back(numel(widest.type));
  }

  Origins take() && {
    std::ranges::stable_sort(entries_, std::greater(), &Entry::cost);
    Origins origins{.is_copy = !computes_};
    for (Entry& entry : entries_) origins.ops.push_back(std::move(entry.op));
    if (origins.ops.empty() && loaded_from_ != kNoOp) origins.ops.push_back({loaded_from_});
    return origins;
  }

 private:
  struct Entry {
    Origins::Op op;
    double cost = 0;
  };

  bool sums_products(const Node& node) const {
    if (node.op != Op::ReduceSum) return false;
    const Node* terms = &graph_[node.inputs[0]];
    while (terms->op == Op::Reshape) terms = &graph_[terms->inputs[0]];
    return terms->op == Op::Mul && terms->origin == node.origin;
  }

  const Graph& graph_;
  const Fusion& fusion_;
  int group_;
  std::vector<ValueId> seen_;
  std::vector<Entry> entries_;
  OpIndex loaded_from_ = kNoOp;
  bool computes_ = false;
};

}  // namespace

Origins find_origins(const PlannedGraph& planned, int group, const std::vector<Write>& writes,
                     std::optional<ValueId> assembly) {
  OriginFinder finder(planned, group);
  if (assembly) finder.add(planned.graph[*assembly]);
  for (const Write& write : writes) finder.visit(write.value);
  return std::move(finder).take();
}

}  // namespace torch_ort::runtime::plan
