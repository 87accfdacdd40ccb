#include "runtime/graph/graph.h"

namespace torch_ort::graph {

const Attribute* Node::find(std::string_view name) const {
  for (const auto& [key, value] : attributes) {
    if (key == name) return &value;
  }
  return nullptr;
}

Number Node::literal() const {
  if (is_floating(type.dtype)) return attribute<double>("value");
  return attribute<int64_t>("value");
}

int64_t element_count(const TensorType& type) { return numel(type).number(); }

int64_t byte_count(const TensorType& type) { return nbytes(type).number(); }

Graph evaluate(Graph graph, std::span<const int64_t> values) {
  for (Node& node : graph.nodes) {
    node.type.shape = to_shape(evaluate(node.type.shape, values));
    for (Shape& sizes : node.sizes) sizes = to_shape(evaluate(sizes, values));
  }
  return graph;
}

size_t bytes_held(const Node& node) {
  size_t dims = node.type.shape.capacity();
  for (const Shape& sizes : node.sizes) dims += sizes.capacity() + 1;
  return sizeof(Node) + dims * sizeof(Dim) + node.inputs.capacity() * sizeof(ValueId) +
         node.attributes.capacity() * sizeof(Attributes::value_type);
}

size_t bytes_held(const Graph& graph) {
  size_t bytes = sizeof(Graph);
  for (const Node& node : graph.nodes) bytes += bytes_held(node);
  return bytes;
}

size_t hash_without_sizes(const Graph& graph) {
  std::u32string words;
  for (const Node& node : graph.nodes) {
    words += {static_cast<char32_t>(node.op), static_cast<char32_t>(node.type.dtype),
              static_cast<char32_t>(node.type.shape.size())};
    words.append(node.inputs.begin(), node.inputs.end());
  }
  return std::hash<std::u32string>()(words);
}

void prune(Graph& graph) {
  const auto boundary = {&graph.inputs, &graph.scalars, &graph.outputs};
  std::vector<bool> live(graph.nodes.size());
  for (const auto* ids : boundary) {
    for (const ValueId id : *ids) live[id] = true;
  }
  for (ValueId id = graph.size() - 1; id >= 0; --id) {
    if (!live[id]) continue;
    for (const ValueId input : graph[id].inputs) live[input] = true;
  }

  std::vector<ValueId> renamed(graph.nodes.size());
  std::vector<Node> kept;
  for (ValueId id = 0; id < graph.size(); ++id) {
    if (!live[id]) continue;
    renamed[id] = static_cast<ValueId>(kept.size());
    kept.push_back(std::move(graph.nodes[id]));
    for (ValueId& input : kept.back().inputs) input = renamed[input];
  }
  graph.nodes = std::move(kept);
  for (auto* ids : boundary) {
    for (ValueId& id : *ids) id = renamed[id];
  }
}

}  // namespace torch_ort::graph
