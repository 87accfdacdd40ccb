#include "runtime/plan/merging.h"

#include <algorithm>

#include "runtime/graph/rewrite.h"
#include "runtime/graph/size_queries.h"
#include "runtime/plan/timeline.h"

namespace torch_ort::runtime::plan {

using namespace graph;

namespace {

// These take no memory of their own, so they are merged exactly when their input is.
bool follows_input(const Node& node) {
  return kind_of(node.op) == OpKind::View || node.op == Op::Extra;
}

// Which nodes give way to their twins. It goes backward, since a repeated chain of ops is not
// computed at all once its end is merged, and then its intermediates are not kept either.
std::vector<bool> choose_merges(const Graph& graph, const std::vector<ValueId>& twins) {
  Timeline timeline(graph);
  // Something like a mask that every layer makes again is worth a little memory.
  int64_t allowance = 0;
  for (const Node& node : graph.nodes) {
    if (kind_of(node.op) == OpKind::View || node.op == Op::Input) continue;
    allowance = std::max(allowance, guess(nbytes(node.type)) / 4);
  }
  std::vector<bool> is_paid_for(graph.size());
  const auto can_keep = [&](ValueId twin, ValueId id) {
    const Dim bytes = nbytes(graph[id].type);
    is_paid_for[twin] = is_paid_for[id];
    if (graph[id].inputs.empty() || is_paid_for[id] ||
        !timeline.has_call_between(timeline.last_use[twin], id) || !is_large(bytes)) {
      return true;
    }
    if (guess(bytes) > allowance) return false;
    allowance -= guess(bytes);
    is_paid_for[twin] = true;
    return true;
  };

  std::vector<bool> is_needed(graph.size());
  std::vector<bool> merges(graph.size());
  for (const ValueId output : graph.outputs) is_needed[output] = true;
  for (ValueId id = graph.size() - 1; id >= 0; --id) {
    if (!is_needed[id]) continue;
    const ValueId twin = twins[id];
    if (twin != id && !follows_input(graph[id]) && can_keep(twin, id)) {
      merges[id] = is_needed[twin] = true;
    } else {
      for (const ValueId input : graph[id].inputs) is_needed[input] = true;
    }
  }
  return merges;
}

}  // namespace

Graph merge_near_duplicates(const Graph& graph) {
  const std::vector<ValueId> twins = find_twins(graph);
  const std::vector<bool> merges = choose_merges(graph, twins);
  std::vector<std::optional<Value>> values(graph.size());
  std::vector<ValueId> new_input(graph.size(), -1);
  return rewrite(graph, [&](Builder& g, const Node& node, const Values& inputs) {
    const ValueId id = id_of(node, graph);
    const ValueId twin = twins[id];
    if (follows_input(node)) new_input[id] = inputs[0].id();
    const bool is_merged =
        follows_input(node) ? twin != id && new_input[twin] == new_input[id] : merges[id];
    return values[id] = is_merged ? values[twin] : g.copy(node, inputs);
  });
}

}  // namespace torch_ort::runtime::plan
