#include "runtime/cuda/plan/anchors.h"

#include "runtime/cuda/plan/prepare.h"

namespace torch_ort::runtime::cuda {
namespace {

using namespace graph;

// The most that a floating value may cost: with one use, with several, and with several when it
// reads no memory, as a mask that is made from coordinates does.
constexpr int kMaxCost = 40;
constexpr int kMaxRepeatedCost = 3;
constexpr int kMaxGeneratedCost = 24;

int own_cost(const Graph& graph, const Node& node) {
  if (kind_of(node.op) == OpKind::View || kind_of(node.op) == OpKind::Leaf) return 0;
  if (node.op == Op::Philox) return kMaxGeneratedCost;
  if (node.op != Op::Cast) return 1;
  const Node& input = graph[node.inputs[0]];
  if (kind_of(input.op) == OpKind::Leaf) return 0;
  // Of a value and its narrower copy, the narrower one is cheaper to store.
  return info(node.type.dtype).bytes < info(input.type.dtype).bytes ? kMaxRepeatedCost : 1;
}

// A use of a view counts as a use of what it shows.
std::vector<int> count_uses(const Graph& graph) {
  std::vector<int> uses(graph.nodes.size());
  for (ValueId id = graph.size() - 1; id >= 0; --id) {
    const bool is_view = kind_of(graph[id].op) == OpKind::View;
    const auto& inputs = graph[id].inputs;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (i == 0 || inputs[i] != inputs[i - 1])
        uses[inputs[i]] += is_view ? std::max(uses[id], 1) : 1;
    }
  }
  return uses;
}

// A check must see every element, also when only some of its results are used.
void anchor_partly_read_guards(const Graph& graph, Anchors& anchors) {
  std::vector<bool> partly_read(graph.nodes.size());
  for (ValueId id = graph.size() - 1; id >= 0; --id) {
    const Node& node = graph[id];
    if (node.op == Op::Guard && partly_read[id]) anchors.is_anchor[id] = true;
    if (node.op == Op::Slice || node.op == Op::Gather || node.op == Op::GatherElements) {
      partly_read[node.inputs[0]] = true;
    }
    if (!partly_read[id] || anchors.is_anchor[id]) continue;
    for (const ValueId input : node.inputs) partly_read[input] = true;
  }
}

}  // namespace

Anchors choose_anchors(const Graph& graph, const std::vector<Placement>& placements) {
  const size_t count = graph.nodes.size();
  Anchors anchors{std::vector<bool>(count), std::vector<bool>(count), std::vector<int>(count)};
  for (const ValueId output : graph.outputs) {
    if (element_count(graph[output].type) != 0)
      anchors.needs_memory[placements[output].buffer] = true;
  }
  for (const Node& node : graph.nodes) {
    if (!is_library_call(node.op)) continue;
    for (const ValueId input : node.inputs) anchors.needs_memory[placements[input].buffer] = true;
  }

  const std::vector<int> uses = count_uses(graph);
  std::vector<bool> reads_memory(count);
  for (ValueId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.op == Op::Input || node.op == Op::Scalar) continue;
    int& cost = anchors.cost[id] = own_cost(graph, node);
    for (const ValueId input : node.inputs) {
      const bool is_load = anchors.is_anchor[input] || graph[input].op == Op::Input;
      cost += is_load ? 1 : anchors.cost[input];
      reads_memory[id] = reads_memory[id] || is_load || reads_memory[input];
    }
    const int repeated_limit = reads_memory[id] ? kMaxRepeatedCost : kMaxGeneratedCost;
    anchors.is_anchor[id] = anchors.needs_memory[id] || is_library_call(node.op) ||
                            is_assembly(node.op) || kind_of(node.op) == OpKind::Reduction ||
                            cost > (uses[id] > 1 ? repeated_limit : kMaxCost);
  }
  anchor_partly_read_guards(graph, anchors);
  return anchors;
}

}  // namespace torch_ort::runtime::cuda
