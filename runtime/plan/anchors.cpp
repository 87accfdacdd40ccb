#include "runtime/plan/anchors.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "runtime/graph/size_queries.h"
#include "runtime/plan/timeline.h"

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
// A launch takes longer than a few elements do, so those may cost twice as much with one use.
constexpr int64_t kFewElements = 1 << 14;
// How often a broadcast value must be repeated, to be worth storing.
constexpr int64_t kFewestRepeats = 8;       // if it regroups axes
constexpr int64_t kFewestSlowRepeats = 64;  // if it is only slow

// What it takes to evaluate one element of a value, down to the anchors and inputs that it reads.
struct Effort {
  int cost = 0;
  int64_t bytes = 0;      // apart from what is broadcast
  bool is_slow = false;   // as a division is
  bool regroups = false;  // it merges axes that are apart in memory, and so shortens a body's rows

  bool is_too_much_for(int64_t repeats) const {
    return (regroups && repeats >= kFewestRepeats) || (is_slow && repeats >= kFewestSlowRepeats);
  }

  int repeated_limit(DType dtype) const {
    if (bytes == 0) return kMaxGeneratedCost;
    return bytes <= info(dtype).bytes ? kMaxNarrowCost : kMaxRepeatedCost;
  }
};

int single_limit(const Node& node) {
  return guess(numel(node.type)) <= kFewElements ? 2 * kMaxCost : kMaxCost;
}

int own_cost(const Graph& graph, const Node& node) {
  if (kind_of(node.op) == OpKind::View || kind_of(node.op) == OpKind::Leaf) return 0;
  if (node.op == Op::Identity) return 0;
  if (node.op == Op::Philox) return kMaxGeneratedCost;
  if (node.op != Op::Cast) return 1;
  const Node& input = graph[node.inputs[0]];
  if (kind_of(input.op) == OpKind::Leaf) return 0;
  // Of a value and its narrower copy, the narrower one is cheaper to store.
  return info(node.type.dtype).bytes < info(input.type.dtype).bytes ? kMaxRepeatedCost : 1;
}

int64_t long_axes(const Node& node) {
  return std::ranges::count_if(node.type.shape, [](const Dim& size) { return guess(size) > 1; });
}

Effort effort_of(const Graph& graph, const Node& node, const std::vector<Effort>& efforts) {
  // To find an element among repeats takes a division too, or else a short innermost loop.
  const bool repeats = node.op == Op::Reshape && graph[node.inputs[0]].op == Op::Expand;
  Effort effort{
      .cost = own_cost(graph, node),
      .is_slow = node.op == Op::Div || node.op == Op::Sqrt || node.op == Op::Gather || repeats,
      .regroups = node.op == Op::Reshape && graph[node.inputs[0]].op == Op::Transpose &&
                  long_axes(node) < long_axes(graph[node.inputs[0]])};
  const bool broadcasts = kind_of(node.op) == OpKind::Elementwise || node.op == Op::Expand;
  for (const ValueId input : node.inputs) {
    const Effort& part = efforts[input];
    effort.cost += part.cost;
    effort.is_slow = effort.is_slow || part.is_slow;
    effort.regroups = effort.regroups || part.regroups;
    if (!broadcasts || numel(graph[input].type) == numel(node.type)) {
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

// How often a kernel that evaluated a value would do so for each of its elements. One number is
// evaluated once by each thread, and a small kernel has time to spare.
Ints count_repeats(const Graph& graph, const Target& target) {
  Ints repeats(graph.nodes.size());
  for (const Node& node : graph.nodes) {
    if (kind_of(node.op) != OpKind::Elementwise) continue;
    const Dim count = numel(node.type);
    for (const ValueId input : node.inputs) {
      const int64_t own = guess(numel(graph[input].type));
      if (own > 1 && own * kFewestRepeats <= guess(count) && reaches(count, target.large_kernel))
        repeats[input] = std::max(repeats[input], guess(count) / own);
    }
  }
  return repeats;
}

constexpr std::string_view kOnce = "once";

std::vector<bool> find_marked(const Graph& graph) {
  const auto only_passes_on = [&](const Node& node) {
    if (node.op != Op::Cast) return kind_of(node.op) == OpKind::View;
    return info(node.type.dtype).bytes > info(graph[node.inputs[0]].type.dtype).bytes;
  };
  std::vector<bool> marked(graph.nodes.size());
  for (const Node& node : graph.nodes) {
    if (node.op != Op::Identity || node.find(kOnce) == nullptr) continue;
    ValueId source = node.inputs[0];
    while (only_passes_on(graph[source])) source = graph[source].inputs[0];
    marked[source] = kind_of(graph[source].op) != OpKind::Leaf;
  }
  return marked;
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

// A floating value is computed where it is used, which may be long after it was recorded.
class Delays {
 public:
  Delays(const Graph& graph, const Overwrites& overwrites)
      : graph_(graph), overwrites_(overwrites), timeline_(graph), debts_(graph.size()) {}

  // Whether the value cannot wait until then: a write would change what it reads, or it would keep
  // more memory alive than its own. Call it for each value in turn, and then settle() if it is
  // stored.
  bool must_not_wait(ValueId id) {
    const Node& node = graph_[id];
    const bool is_view = kind_of(node.op) == OpKind::View;
    const ValueId last_use = timeline_.last_use[id];
    Debt& debt = debts_[id];
    for (const ValueId input : node.inputs) {
      debt.deadline = std::min(debt.deadline, debts_[input].deadline);
      if (timeline_.last_use[input] == (is_view ? last_use : id)) {
        debt.held += std::exchange(debts_[input].held, 0);
      }
    }
    if (is_view) return overwrites_.rescued.contains(id);
    return last_use >= debt.deadline ||
           (timeline_.has_call_between(id, last_use) &&
            guess(debt.held) > guess(nbytes(node.type)) && is_large(debt.held));
  }

  bool holds_much(ValueId id) const { return is_large(debts_[id].held); }

  void settle(ValueId id) {
    const Node& node = graph_[id];
    debts_[id].held = node.op == Op::Input ? 0 : nbytes(node.type);
    // A view that is stored may be the very memory that is overwritten.
    if (kind_of(node.op) != OpKind::View || overwrites_.rescued.contains(id))
      debts_[id].deadline = kNever;
  }

  // The write that changes its memory is a deadline for its readers.
  void note_overwrite(ValueId id) {
    const auto write = overwrites_.overwritten_by.find(id);
    if (write == overwrites_.overwritten_by.end()) return;
    debts_[id].deadline = std::min(debts_[id].deadline, write->second);
  }

 private:
  static constexpr ValueId kNever = std::numeric_limits<ValueId>::max();

  struct Debt {
    ValueId deadline = kNever;
    Dim held;  // the bytes of the intermediates that only this value still needs
  };

  const Graph& graph_;
  const Overwrites& overwrites_;
  Timeline timeline_;
  std::vector<Debt> debts_;
};

}  // namespace

Value computed_once(Value x) {
  return x.builder().add(Op::Identity, {x}, x.type(), {{kOnce, int64_t{1}}});
}

Anchors choose_anchors(const Graph& graph, const std::vector<Placement>& placements,
                       const Overwrites& overwrites, const Target& target) {
  const size_t count = graph.nodes.size();
  Anchors anchors{std::vector<bool>(count), std::vector<bool>(count), std::vector<int>(count),
                  std::vector<bool>(count)};
  for (const ValueId output : graph.outputs) {
    if (numel(graph[output].type) != 0) anchors.needs_memory[placements[output].buffer] = true;
  }
  for (const Node& node : graph.nodes) {
    if (!is_library_call(node.op)) continue;
    for (const ValueId input : node.inputs) anchors.needs_memory[placements[input].buffer] = true;
  }
  for (const ValueId write : overwrites.writes)
    anchors.needs_memory[placements[write].buffer] = true;

  Delays delays(graph, overwrites);
  const std::vector<int> uses = count_uses(graph);
  const Ints repeats = count_repeats(graph, target);
  const std::vector<bool> marked = find_marked(graph);
  std::vector<Effort> efforts(count);  // as the users of each value see it
  for (ValueId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.op == Op::Scalar) continue;
    const Effort effort = effort_of(graph, node, efforts);
    anchors.cost[id] = effort.cost;
    anchors.is_anchor[id] =
        node.op != Op::Input &&
        (delays.must_not_wait(id) || anchors.needs_memory[id] || is_library_call(node.op) ||
         is_assembly(node.op) || kind_of(node.op) == OpKind::Reduction || marked[id] ||
         effort.is_too_much_for(repeats[id]) ||
         effort.cost >
             (uses[id] > 1 ? effort.repeated_limit(node.type.dtype) : single_limit(node)));
    const bool is_load = anchors.is_anchor[id] || node.op == Op::Input;
    efforts[id] = is_load ? Effort{1, info(node.type.dtype).bytes} : effort;
    anchors.frees_memory[id] = anchors.is_anchor[id] && delays.holds_much(id);
    if (is_load) delays.settle(id);
    delays.note_overwrite(id);
  }
  anchor_partly_read_guards(graph, anchors);
  return anchors;
}

}  // namespace torch_ort::runtime::plan
