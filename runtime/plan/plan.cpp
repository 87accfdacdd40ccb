#include "runtime/plan/plan.h"

#include "runtime/plan/batching.h"
#include "runtime/plan/donation.h"
#include "runtime/plan/prepare.h"

namespace torch_ort::runtime::plan {

size_t Plan::bytes_held() const {
  size_t bytes = memory.buffers.size() * sizeof(Buffer) + steps.size() * sizeof(Task);
  for (const Task& step : steps) {
    const auto* call = std::get_if<LibraryCall>(&step);
    if (call == nullptr) continue;
    // Each view of a tensor has sizes and strides, much like the node.
    bytes += graph::bytes_held(call->node) * (1 + call->operands.size() + call->results.size());
  }
  return bytes;
}

// The passes, in their order. Each has a header that says what it decides.
Plan make_plan(const graph::Graph& given, const Donations& offered, const Target& target) {
  Plan plan;
  graph::Graph graph = prepare(given, target);
  const Overwrites overwrites = choose_overwrites(graph, offered);
  const std::vector<Placement> placements = place_values(graph, overwrites, offered, target);
  const Fusion fusion =
      fuse(graph, choose_anchors(graph, placements, overwrites, target), overwrites);
  std::vector<Task> tasks = make_tasks({graph, placements, fusion}, target);
  plan.donations = accept_donations(graph, placements, offered, tasks);
  plan.steps = batch_tasks(graph, placements, std::move(tasks));
  plan.memory = plan_memory(graph, placements, plan.steps, target);
  plan.cost = cost_of(plan.steps);
  return plan;
}

}  // namespace torch_ort::runtime::plan
