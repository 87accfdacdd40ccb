#include "backend/engine/early_checks.h"

#include <algorithm>

#include "runtime/graph/ops.h"
#include "runtime/graph/rewrite.h"

namespace torch_ort::backend {

using namespace graph;

Graph any_failure(const Graph& graph) {
  Builder g;
  Values inputs;
  for (const ValueId input : graph.inputs) inputs.push_back(g.input(graph[input].type));
  Value failed = full(g, {DType::Bool, {1}}, 0);
  splice(g, graph, inputs,
         [&](Builder&, const Node& node, const Values& x) -> std::optional<Value> {
           if (node.op != Op::Guard) return std::nullopt;
           failed = failed | any(flatten(~x[0]), {0});
           return where(x[0], x[1], x[2]);
         });
  g.output(failed);
  Graph result = std::move(g).finish();
  result.checks.clear();
  return result;
}

bool is_costly(const Graph& graph) {
  return std::ranges::any_of(graph.nodes, [](const Node& node) {
    const OpKind kind = kind_of(node.op);
    return (kind == OpKind::Library && node.op != Op::CumSum) || kind == OpKind::Function;
  });
}

}  // namespace torch_ort::backend
