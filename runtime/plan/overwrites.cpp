#include "runtime/plan/overwrites.h"

#include <algorithm>

#include "runtime/graph/size_queries.h"
#include "runtime/plan/views.h"

namespace torch_ort::runtime::plan {
namespace {

using namespace graph;

bool is_slice(const Graph& /*graph*/, const Node& node) { return node.op == Op::Slice; }

bool is_small_slice(const Graph& graph, const Node& node) {
  return node.op == Op::Slice &&
         2 * guess(numel(node.type)) <= guess(numel(graph[node.inputs[0]].type));
}

// Until when each value's memory is needed, if certain slices are copied as they are taken. Node n
// takes its first operand at time 2n, and the others at 2n + 1, when a write has begun.
Ints find_last_needs(const Graph& graph, bool (*is_copied)(const Graph&, const Node&)) {
  Ints needed(graph.size());
  for (const ValueId output : graph.outputs) needed[output] = int64_t{2} * graph.size();
  for (ValueId id = graph.size() - 1; id >= 0; --id) {
    const Node& node = graph[id];
    const bool shares = kind_of(node.op) == OpKind::View && !is_copied(graph, node);
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const int64_t time = shares ? needed[id] : int64_t{2} * id + static_cast<int64_t>(i != 0);
      needed[node.inputs[i]] = std::max(needed[node.inputs[i]], time);
    }
  }
  return needed;
}

// Of a slice of a slice, the inner one is copied if that is enough.
void rescue_slices(const Graph& graph, Overwrites& overwrites) {
  const Ints needed = find_last_needs(graph, is_slice);
  std::vector<ValueId> owner(graph.size());  // of the memory that each value is in
  for (ValueId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    owner[id] = kind_of(node.op) == OpKind::View ? owner[node.inputs[0]] : id;
    const auto write = overwrites.overwritten_by.find(owner[id]);
    if (node.op == Op::Slice && write != overwrites.overwritten_by.end() &&
        needed[id] >= int64_t{2} * write->second) {
      overwrites.rescued.insert(id);
      owner[id] = id;
    }
  }
}

}  // namespace

Overwrites choose_overwrites(const Graph& graph, const Donations& offered) {
  std::set<ValueId> writable_inputs;
  for (const Donation& donation : offered) writable_inputs.insert(graph.inputs[donation.input]);
  const Ints needed = find_last_needs(graph, is_small_slice);
  Overwrites overwrites;
  for (ValueId id = 0; id < graph.size(); ++id) {
    if (!is_partial_write(graph[id].op)) continue;
    ValueId old = graph[id].inputs[0];
    while (only_reorders(graph[old].op)) old = graph[old].inputs[0];
    const OpKind kind = kind_of(graph[old].op);
    const bool is_writable =
        kind == OpKind::Leaf ? writable_inputs.contains(old) : kind != OpKind::View;
    if (!is_writable || needed[old] != int64_t{2} * id) continue;
    overwrites.writes.insert(id);
    overwrites.overwritten_by[old] = id;
  }
  rescue_slices(graph, overwrites);
  return overwrites;
}

}  // namespace torch_ort::runtime::plan
