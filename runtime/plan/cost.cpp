#include "runtime/plan/cost.h"

namespace torch_ort::runtime::plan {
namespace {

using namespace graph;

// An axis that is broadcast is read once.
Dim bytes_in(const TensorView& view) {
  Dim bytes = info(view.type.dtype).bytes;
  for (size_t axis = 0; axis < view.type.shape.size(); ++axis) {
    if (view.placement.strides[axis] != 0) bytes *= view.type.shape[axis];
  }
  return bytes;
}

Dim bytes_of(const LibraryCall& call) {
  // A scatter in place reads its indices and updates, and writes as much as the updates.
  if (call.is_in_place) return bytes_in(call.operands[1]) + nbytes(call.operands[2].type) * 2;
  Dim bytes = 0;
  for (const TensorView& operand : call.operands) bytes += bytes_in(operand);
  for (const auto& [index, result] : call.results) bytes += bytes_in(result);
  return bytes;
}

}  // namespace

Cost cost_of(const Graph& graph, const std::vector<Task>& steps, const Target& target) {
  Cost cost;
  for (const Task& step : steps) {
    if (const auto* parts = std::get_if<Parts>(&step)) {
      ++cost.launches;
      for (const Part& part : *parts) cost.kernel_bytes += part.bytes;
      continue;
    }
    const auto& call = std::get<LibraryCall>(step);
    const LibraryOp* entry = target.find(call.node.op);
    ensure(entry != nullptr, "an op is neither generated nor in the target's library");
    ++cost.library_calls;
    if (entry->flops != nullptr) cost.library_flops += entry->flops(graph, call.node);
    cost.library_bytes += bytes_of(call);
  }
  return cost;
}

}  // namespace torch_ort::runtime::plan
