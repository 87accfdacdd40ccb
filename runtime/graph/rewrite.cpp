#include "runtime/graph/rewrite.h"

#include <algorithm>
#include <bit>
#include <map>
#include <utility>

#include "runtime/graph/aten_call.h"
#include "runtime/graph/size_queries.h"

namespace torch_ort::graph {
namespace {

bool same_computation(const Node& a, const Node& b) {
  const bool heeds_settings = kind_of(a.op) == OpKind::Library || kind_of(a.op) == OpKind::Function;
  const auto same = [](const Shape& x, const Shape& y) { return always_equal(x, y); };
  return a.type.dtype == b.type.dtype && a.attributes == b.attributes && have_same_call(a, b) &&
         (!heeds_settings || a.settings == b.settings) && same(a.type.shape, b.type.shape) &&
         std::ranges::equal(a.sizes, b.sizes, same);
}

// Constants are told apart by their bits, since 0.0 equals -0.0.
int64_t literal_bits(const Node& node) {
  if (node.op != Op::Constant) return 0;
  return std::visit([](auto number) { return std::bit_cast<int64_t>(number); }, node.literal());
}

// The sizes keep the thousands of slices of one tensor apart. Those of an FX graph have no values.
Ints key_of(const Node& node, const std::vector<ValueId>& first_twin) {
  Ints key{static_cast<int64_t>(node.op), literal_bits(node)};
  for (const ValueId input : node.inputs) key.push_back(first_twin[input]);
  const auto add = [&](const Shape& sizes) {
    for (const Dim& size : sizes) {
      if (has_value(size)) key.push_back(guess(size));
    }
  };
  add(node.type.shape);
  std::ranges::for_each(node.sizes, add);
  return key;
}

}  // namespace

Values splice(Builder& g, const Graph& graph, const Values& inputs, const Rewriter& rewriter) {
  for (const Check& check : graph.checks) g.add_check(check);
  Values values;
  values.reserve(graph.nodes.size());
  auto next_input = inputs.begin();
  for (const Node& node : graph.nodes) {
    if (node.op == Op::Input) {
      values.push_back(*next_input++);
    } else if (node.op == Op::Scalar) {
      values.push_back(g.scalar(node.type.dtype));
    } else {
      Values operands;
      for (const ValueId input : node.inputs) operands.push_back(values[input]);
      g.use_settings(node.settings);
      g.use_origin(node.origin);
      const auto replacement = rewriter(g, node, operands);
      values.push_back(replacement ? *replacement : g.copy(node, operands));
    }
  }
  Values outputs;
  for (const ValueId output : graph.outputs) outputs.push_back(values[output]);
  return outputs;
}

Graph rewrite(const Graph& graph, const Rewriter& rewriter) {
  Builder g;
  Values inputs;
  for (const ValueId input : graph.inputs) inputs.push_back(g.input(graph[input].type));
  for (const Value output : splice(g, graph, inputs, rewriter)) g.output(output);
  return std::move(g).finish();
}

Rewriter bind_symbols(Shape symbols) {
  return [symbols = std::move(symbols)](Builder& g, const Node& node, const Values& inputs) {
    Node bound = node;
    bound.type.shape = substitute(node.type.shape, symbols);
    for (Shape& sizes : bound.sizes) sizes = substitute(sizes, symbols);
    return g.copy(bound, inputs);
  };
}

std::vector<ValueId> find_twins(const Graph& graph) {
  std::map<Ints, std::vector<ValueId>> latest;
  std::vector<ValueId> twins(graph.size());
  std::vector<ValueId> first_twin(graph.size());
  for (ValueId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    twins[id] = first_twin[id] = id;
    if (node.op == Op::Input || node.op == Op::Scalar) continue;
    std::vector<ValueId>& candidates = latest[key_of(node, first_twin)];
    const auto same = std::ranges::find_if(
        candidates, [&](ValueId candidate) { return same_computation(graph[candidate], node); });
    if (same == candidates.end()) {
      candidates.push_back(id);
    } else {
      twins[id] = std::exchange(*same, id);
      first_twin[id] = first_twin[twins[id]];
    }
  }
  return twins;
}

Graph merge_duplicates(const Graph& graph) {
  const std::vector<ValueId> twins = find_twins(graph);
  std::vector<std::optional<Value>> values(graph.size());
  return rewrite(graph, [&](Builder& g, const Node& node, const Values& inputs) {
    const ValueId id = id_of(node, graph);
    return values[id] = twins[id] == id ? g.copy(node, inputs) : values[twins[id]];
  });
}

}  // namespace torch_ort::graph
