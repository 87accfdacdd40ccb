#include "backend/engine/early_checks.h"

#include <algorithm>
#include <set>

#include "runtime/graph/kernel_call.h"
#include "runtime/graph/ops.h"
#include "runtime/graph/rewrite.h"
#include "runtime/plan/small_assemblies.h"
#include "runtime/plan/views.h"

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
  g.output(has_kernel_checks(graph) ? full(g, failed.type(), 1) : failed);
  Graph result = std::move(g).finish();
  result.checks.clear();
  return result;
}

std::optional<Graph> with_writes_held(const Graph& graph, const runtime::Donations& written) {
  const auto source_of = [&](ValueId id) {
    while (runtime::plan::only_reorders(graph[id].op) || graph[id].op == Op::Identity)
      id = graph[id].inputs[0];
    return id;
  };
  std::set<ValueId> scatters;
  runtime::Donations numbers;  // such as a cache's length
  for (const auto& [input, output] : written) {
    const ValueId write = source_of(graph.outputs[output]);
    const Node& node = graph[write];
    const bool puts_slice =
        node.op == Op::ScatterElements && node.find("reduction") == nullptr &&
        graph[node.inputs[1]].type.shape[node.attribute<int64_t>("axis")] == 1 &&
        source_of(node.inputs[0]) == graph.inputs[input];
    if (puts_slice) {
      scatters.insert(write);
    } else if (numel(node.type) == 1 && numel(graph[graph.inputs[input]].type) == 1) {
      numbers.push_back({input, output});
    } else {
      return std::nullopt;
    }
  }
  Builder g;
  Values inputs;
  for (const ValueId input : graph.inputs) inputs.push_back(g.input(graph[input].type));
  const Value failed = reshape(g.input({DType::Bool, {1}}), {});
  Values outputs = splice(g, graph, inputs,
                          [&](Builder&, const Node& node, const Values& x) -> std::optional<Value> {
                            if (!scatters.contains(id_of(node, graph))) return std::nullopt;
                            Node skipping = node;
                            skipping.attributes.emplace_back(runtime::plan::kMaySkip, int64_t{1});
                            return g.copy(skipping, {x[0], where(failed, -1, x[1]), x[2]});
                          });
  for (const auto& [input, output] : numbers) {
    outputs[output] = where(failed, reshape(inputs[input], {}), outputs[output]);
  }
  for (const Value output : outputs) g.output(output);
  return std::move(g).finish();
}

bool is_costly(const Graph& graph) {
  return std::ranges::any_of(graph.nodes, [](const Node& node) {
    const OpKind kind = kind_of(node.op);
    return (kind == OpKind::Library && node.op != Op::CumSum) || kind == OpKind::Function;
  });
}

}  // namespace torch_ort::backend
