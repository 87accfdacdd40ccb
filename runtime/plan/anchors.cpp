#include "runtime/plan/anchors.h"

#include <algorithm>

namespace torch_ort::runtime::plan {
namespace {

using namespace graph;

// The most that a floating value may cost: with one use; with several; with several when it reads
// no more memory than its own would be; and with several when it reads only what is broadcast, as a
// mask that is made from coordinates does.
constexpr int kMaxCost = 40;
constexpr int kMaxRepeatedCost = 3;
constexpr int kMaxNarrowCost = 12;
constexpr int kMaxGeneratedCost = 24;

// What it takes to evaluate one element of a value, down to the anchors and inputs that it reads.
struct Effort {
  int cost = 0;
  int64_t bytes = 0;     // apart from what is broadcast
  bool is_slow = false;  // as a division is

  int repeated_limit(DType dtype) const {
    if (bytes == 0) return kMaxGeneratedCost;
    return bytes <= info(dtype).bytes ? kMaxNarrowCost : kMaxRepeatedCost;
  }
};

int own_cost(const Graph& graph, const Node& node) {
  if (kind_of(node.op) == OpKind::View || kind_of(node.op) == OpKind::Leaf) return 0;
  if (node.op == Op::Philox) return kMaxGeneratedCost;
  if (node.op != Op::Cast) return 1;
  const Node& input = graph[node.inputs[0]];
  if (kind_of(input.op) == OpKind::Leaf) return 0;
  // Of a value and its narrower copy, the narrower one is cheaper to store.
  return info(node.type.dtype).bytes < info(input.type.dtype).bytes ? kMaxRepeatedCost : 1;
}

Effort effort_of(const Graph& graph, const Node& node, const std::vector<Effort>& efforts) {
  Effort effort{.cost = own_cost(graph, node),
                .is_slow = node.op == Op::Div || node.op == Op::Sqrt};
  const bool broadcasts = kind_of(node.op) == OpKind::Elementwise || node.op == Op::Expand;
  for (const ValueId input : node.inputs) {
    const Effort& part = efforts[input];
    effort.cost += part.cost;
    effort.is_slow = effort.is_slow || part.is_slow;
    if (!broadcasts || element_count(graph[input].type) == element_count(node.type)) {
      effort.bytes += part.bytes;
    }
  }
  return effort;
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

// Whether a kernel that evaluated a value would do so many times for each of its elements. One
// number is evaluated once by each thread, and a small kernel has time to spare.
std::vector<bool> find_widely_broadcast(const Graph& graph) {
  constexpr int64_t kLargeKernel = int64_t{1} << 20;
  std::vector<bool> broadcast(graph.nodes.size());
  for (const Node& node : graph.nodes) {
    const int64_t count = element_count(node.type);
    for (const ValueId input : node.inputs) {
      const int64_t own = element_count(graph[input].type);
      const bool spreads = kind_of(node.op) == OpKind::Elementwise && count >= kLargeKernel;
      if (spreads && own > 1 && own * 64 <= count) broadcast[input] = true;
    }
  }
  return broadcast;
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
  const std::vector<bool> broadcast = find_widely_broadcast(graph);
  std::vector<Effort> efforts(count);  // as the users of each value see it
  for (ValueId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.op == Op::Scalar) continue;
    const Effort effort = effort_of(graph, node, efforts);
    anchors.cost[id] = effort.cost;
    anchors.is_anchor[id] =
        node.op != Op::Input &&
        (anchors.needs_memory[id] || is_library_call(node.op) || is_assembly(node.op) ||
         kind_of(node.op) == OpKind::Reduction || (broadcast[id] && effort.is_slow) ||
         effort.cost > (uses[id] > 1 ? effort.repeated_limit(node.type.dtype) : kMaxCost));
    const bool is_load = anchors.is_anchor[id] || node.op == Op::Input;
    efforts[id] = is_load ? Effort{1, info(node.type.dtype).bytes} : effort;
  }
  anchor_partly_read_guards(graph, anchors);
  return anchors;
}

}  // namespace torch_ort::runtime::plan
