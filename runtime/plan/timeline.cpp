#include "runtime/plan/timeline.h"

#include <algorithm>

#include "runtime/graph/size_queries.h"
#include "runtime/plan/target.h"

namespace torch_ort::runtime::plan {

using namespace graph;

Timeline::Timeline(const Graph& graph) : last_use(graph.size()), calls_before{0} {
  for (const ValueId output : graph.outputs) last_use[output] = graph.size();
  for (ValueId id = graph.size() - 1; id >= 0; --id) {
    const ValueId use = kind_of(graph[id].op) == OpKind::View ? last_use[id] : id;
    for (const ValueId input : graph[id].inputs) last_use[input] = std::max(last_use[input], use);
  }
  for (const Node& node : graph.nodes) {
    const bool is_call = is_library_call(node.op) || is_assembly(node.op);
    calls_before.push_back(calls_before.back() + static_cast<int>(is_call && node.op != Op::Extra));
  }
}

bool is_large(const Dim& bytes) { return reaches(bytes, 32 << 10); }

}  // namespace torch_ort::runtime::plan
