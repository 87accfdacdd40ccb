#include "runtime/plan/merging.h"

#include <algorithm>

#include "runtime/graph/rewrite.h"
#include "runtime/graph/size_queries.h"
#include "runtime/plan/timeline.h"

namespace torch_ort::runtime::plan {

using namespace graph;

Graph merge_near_duplicates(const Graph& graph) {
  Timeline timeline(graph);
  // Something like a mask that every layer makes again is worth a little memory.
  int64_t allowance = 0;
  for (const Node& node : graph.nodes) {
    if (kind_of(node.op) == OpKind::View || node.op == Op::Input) continue;
    allowance = std::max(allowance, guess(nbytes(node.type)) / 4);
  }
  std::vector<bool> is_kept(graph.size());
  return merge_duplicates(graph, [&](ValueId earlier, ValueId later) {
    const Node& node = graph[earlier];
    const bool is_free =
        kind_of(node.op) == OpKind::View || node.inputs.empty() || is_kept[earlier];
    ValueId& last_use = timeline.last_use[earlier];
    if (!is_free && timeline.has_call_between(last_use, later) && is_large(nbytes(node.type))) {
      if (guess(nbytes(node.type)) > allowance) return false;
      allowance -= guess(nbytes(node.type));
      is_kept[earlier] = true;
    }
    last_use = std::max(last_use, timeline.last_use[later]);
    return true;
  });
}

}  // namespace torch_ort::runtime::plan
