#include "runtime/ort/donation.h"

#include <algorithm>
#include <set>

namespace torch_ort::runtime::ort {
namespace {

using namespace graph;

// An output that shares an input's buffer silently corrupts any node that reads the input later, or
// at another position. So every reader of the input must lead to the output, through elementwise
// nodes of that one shape.
bool is_safe(const Graph& graph, ValueId input, ValueId output, int readers) {
  const TensorType& type = graph[input].type;
  const auto is_alike = [&](const Node& node) {
    return kind_of(node.op) == OpKind::Elementwise && node.type.shape == type.shape;
  };
  if (graph[output].type != type || !is_alike(graph[output])) return false;
  std::set<ValueId> seen{output};
  std::vector<ValueId> pending{output};
  while (!pending.empty() && readers > 0) {
    const Node& node = graph[pending.back()];
    pending.pop_back();
    for (const ValueId operand : node.inputs) {
      if (operand == input) --readers;
      if (operand > input && is_alike(graph[operand]) && seen.insert(operand).second) {
        pending.push_back(operand);
      }
    }
  }
  return readers == 0;
}

}  // namespace

Donations safe_donations(const Graph& graph, const Donations& offered) {
  std::vector<int> readers(graph.nodes.size());
  for (const ValueId output : graph.outputs) ++readers[output];
  for (const Node& node : graph.nodes) {
    for (const ValueId input : node.inputs) ++readers[input];
  }
  Donations safe = offered;
  std::erase_if(safe, [&](const Donation& donation) {
    const ValueId input = graph.inputs[donation.input];
    return !is_safe(graph, input, graph.outputs[donation.output], readers[input]);
  });
  return safe;
}

}  // namespace torch_ort::runtime::ort
