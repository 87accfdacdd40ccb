#include "runtime/ort/lifetimes.h"

#include <algorithm>
#include <map>
#include <numeric>

namespace torch_ort::runtime::ort {

using namespace graph;

std::vector<Lifetime> lifetimes(const Graph& graph) {
  std::vector<ValueId> owners(graph.size());
  std::iota(owners.begin(), owners.end(), 0);
  std::map<ValueId, Lifetime> lives;
  const auto begin = [&](ValueId id, Lifetime::Role role, int64_t step) {
    lives[id] = {role, graph[id].op, byte_count(graph[id].type), step, step};
  };
  for (const ValueId input : graph.inputs) begin(input, Lifetime::Role::Input, 0);
  int64_t step = 0;
  for (ValueId id = 0; id < graph.size(); ++id) {
    if (kind_of(graph[id].op) == OpKind::Leaf) continue;
    if (graph[id].op == Op::Reshape) {  // it shares its input's buffer
      owners[id] = owners[graph[id].inputs[0]];
      continue;
    }
    for (const ValueId input : graph[id].inputs) {
      if (lives.contains(owners[input])) lives[owners[input]].last_step = step;
    }
    begin(id, Lifetime::Role::Intermediate, step);
    ++step;
  }
  for (const ValueId output : graph.outputs) {
    if (graph[owners[output]].op == Op::Input || !lives.contains(owners[output])) {
      begin(output, Lifetime::Role::Output, std::max<int64_t>(step - 1, 0));
    } else {
      lives[owners[output]].role = Lifetime::Role::Output;
    }
  }
  std::vector<Lifetime> result;
  for (const auto& [id, life] : lives) result.push_back(life);
  return result;
}

}  // namespace torch_ort::runtime::ort
