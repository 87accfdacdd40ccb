#include "runtime/graph/rewrite.h"

#include <algorithm>
#include <bit>
#include <map>
#include <utility>

#include "runtime/graph/size_queries.h"

namespace torch_ort::graph {
namespace {

bool same_computation(const Node& a, const Node& b) {
  const bool heeds_settings = kind_of(a.op) == OpKind::Library || kind_of(a.op) == OpKind::Function;
  const auto same = [](const Shape& x, const Shape& y) { return always_equal(x, y); };
  return a.type.dtype == b.type.dtype && a.attributes == b.attributes &&
         (!heeds_settings || a.settings == b.settings) && same(a.type.shape, b.type.shape) &&
         std::ranges::equal(a.sizes, b.sizes, same);
}

// Constants are told apart by their bits, since 0.0 equals -0.0.
int64_t literal_bits(const Node& node) {
  if (node.op != Op::Constant) return 0;
  return std::visit([](auto number) { return std::bit_cast<int64_t>(number); }, node.literal());
}

// The sizes keep the thousands of slices of one tensor apart. Those of an FX graph have no values.
Ints key_of(const Node& node, const Values& inputs) {
  Ints key{static_cast<int64_t>(node.op), literal_bits(node)};
  for (const Value input : inputs) key.push_back(input.id());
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

Graph merge_duplicates(const Graph& graph, const MergePolicy& accepts) {
  std::map<Ints, std::vector<std::pair<ValueId, Value>>> seen;
  return rewrite(graph, [&](Builder& g, const Node& node, const Values& inputs) {
    const auto id = static_cast<ValueId>(&node - graph.nodes.data());
    auto& candidates = seen[key_of(node, inputs)];
    const auto same = std::ranges::find_if(candidates, [&](const auto& candidate) {
      return same_computation(graph[candidate.first], node);
    });
    if (same == candidates.end()) return candidates.emplace_back(id, g.copy(node, inputs)).second;
    if (accepts && !accepts(same->first, id)) *same = {id, g.copy(node, inputs)};
    return same->second;
  });
}

}  // namespace torch_ort::graph
