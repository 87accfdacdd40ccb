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

int64_t element_count(const TensorType& type) { return product(type.shape).number(); }

int64_t byte_count(const TensorType& type) { return element_count(type) * info(type.dtype).bytes; }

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
