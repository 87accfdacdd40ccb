#include "runtime/plan/plan.h"

#include "runtime/plan/batching.h"
#include "runtime/plan/donation.h"
#include "runtime/plan/prepare.h"

namespace torch_ort::runtime::plan {

// The passes, in their order. Each has a header that says what it decides.
Plan make_plan(const graph::Graph& given, const Donations& offered, const Target& target) {
  Plan plan;
  graph::Graph graph = prepare(given, target);
  const Overwrites overwrites = choose_overwrites(graph, offered);
  const std::vector<Placement> placements = place_values(graph, overwrites, offered, target);
  const Fusion fusion = fuse(graph, choose_anchors(graph, placements, overwrites), overwrites);
  std::vector<Task> tasks = make_tasks({graph, placements, fusion}, target);
  plan.donations = accept_donations(graph, placements, offered, tasks);
  plan.steps = batch_tasks(graph, placements, std::move(tasks));
  plan.memory = plan_memory(graph, placements, plan.steps, target);
  plan.cost = cost_of(graph, plan.steps, target);
  return plan;
}

}  // namespace torch_ort::runtime::plan
