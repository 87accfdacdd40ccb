#include "runtime/plan/epilogues.h"

#include <set>

#include "runtime/graph/ops.h"
#include "runtime/graph/rewrite.h"
#include "runtime/graph/size_queries.h"
#include "runtime/plan/uses.h"

namespace torch_ort::runtime::plan {
namespace {

using namespace graph;

// A thin product is better off as a generated kernel, and one of odd sizes with padding.
bool takes_epilogue(const Graph& graph, const Node& node) {
  if (node.op != Op::Gemm) return node.op == Op::Conv && node.type.shape.size() == 4;
  const Shape& weight = graph[node.inputs[1]].type.shape;
  return guess(node.type.shape[0]) > 8 && guess(weight[0]) % 8 == 0 && guess(weight[1]) % 8 == 0 &&
         graph[node.inputs[2]].type.shape.size() == 1;
}

bool can_apply(const Graph& graph, const Uses& uses, const Node& call, ValueId id) {
  const Node& node = graph[id];
  if (node.op != Op::Gelu) return node.op == Op::Relu;
  const Node& rounded = graph[uses.sole_user(id).value_or(id)];
  const bool ends_in_own_type = node.type.dtype == call.type.dtype ||
                                (rounded.op == Op::Cast && rounded.type.dtype == call.type.dtype);
  return call.op == Op::Gemm && node.attribute<std::string>("approximate") == "tanh" &&
         ends_in_own_type;
}

}  // namespace

Graph fuse_epilogues(const Graph& graph) {
  const Uses uses(graph);
  std::set<ValueId> applied;
  return rewrite(graph, [&](Builder& g, const Node& node, const Values& inputs) {
    const ValueId id = id_of(node, graph);
    if (applied.contains(id)) return std::optional(inputs[0]);
    const auto next = takes_epilogue(graph, node) ? uses.sole_consumer(id) : std::nullopt;
    if (!next || !can_apply(graph, uses, node, *next)) return std::optional<Value>();
    applied.insert(*next);
    Node fused = node;
    fused.attributes.emplace_back(kEpilogue, std::string(name_of(graph[*next].op)));
    return std::optional(g.copy(fused, inputs));
  });
}

std::optional<Value> separate_bias(const Node& node, const Values& inputs) {
  if (node.op != Op::Conv || inputs.size() < 3) return std::nullopt;
  const Value plain = inputs[0].builder().copy(node, {inputs[0], inputs[1]});
  return cast(widen(plain) + along_axis(widen(inputs[2]), 1, plain.rank()), node.type.dtype);
}

}  // namespace torch_ort::runtime::plan
