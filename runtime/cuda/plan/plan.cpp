#include "runtime/cuda/plan/plan.h"

#include <algorithm>

#include "runtime/cuda/plan/anchors.h"
#include "runtime/cuda/plan/batching.h"
#include "runtime/cuda/plan/donation.h"
#include "runtime/cuda/plan/memory.h"
#include "runtime/cuda/plan/prepare.h"

namespace torch_ort::runtime::cuda {
namespace {

using namespace graph;

class Planner {
 public:
  explicit Planner(Graph prepared)
      : graph_(std::move(prepared)),
        placements_(place_values(graph_)),
        fusion_(fuse(graph_, placements_)) {}

  Plan plan(const Donations& offered) && {
    for (int index = 0; index < std::ssize(fusion_.groups); ++index) {
      const Group& group = fusion_.groups[index];
      if (group.members.empty()) continue;
      const ValueId first = group.members.front();
      if (graph_[first].op == Op::Extra) {
        add_extra_result(first);
      } else if (is_library_call(graph_[first].op)) {
        add_library_call(first);
      } else if (graph_[first].op == Op::Concat) {
        add_concat(first);
      } else if (graph_[first].op == Op::StridedWrite) {
        add_strided_write(first);
      } else {
        add_kernel(index, group);
      }
    }
    Donations accepted = accept_donations(graph_, placements_, offered, tasks_);
    Plan plan = batch_tasks(std::move(tasks_));
    plan.donations = std::move(accepted);
    plan_memory(graph_, placements_, plan);
    count_cost(graph_, plan);
    return plan;
  }

 private:
  KernelPart part(int group, const Domain& domain, const std::vector<Write>& writes) const {
    return generate(build_body({graph_, placements_, fusion_}, group, domain, writes),
                    graph_.size());
  }

  KernelPart copy(ValueId value, Placement to) const {
    const Ints sizes = sizes_of(graph_[value]);
    return part(Fusion::kNoGroup, Domain::between(sizes, sizes), {{value, std::move(to)}});
  }

  void add_kernel(int index, const Group& group) {
    std::vector<Write> writes;
    for (const ValueId member : group.members) {
      if (fusion_.stored[member]) writes.push_back({member, placements_[member]});
    }
    tasks_.emplace_back(Parts{part(index, group.domain, writes)});
  }

  void add_concat(ValueId id) {
    const int64_t axis = graph_[id].attribute<int64_t>("axis");
    Placement piece = placements_[id];
    Parts parts;
    for (const ValueId input : graph_[id].inputs) {
      parts.push_back(copy(input, piece));
      piece.offset += graph_[input].type.shape[axis].number() * piece.strides[axis];
    }
    tasks_.emplace_back(std::move(parts));
  }

  void add_strided_write(ValueId id) {
    const Node& node = graph_[id];
    tasks_.emplace_back(Parts{copy(node.inputs[0], placements_[id])});
    tasks_.emplace_back(
        Parts{copy(node.inputs[1], {id, to_ints(node.sizes[0]), node.sizes[1][0].number()})});
  }

  TensorView view(ValueId id) const { return {graph_[id].type, placements_[id]}; }

  size_t scalar_index(ValueId id) const {
    ensure(graph_[id].op == Op::Scalar, "a seed is not a scalar");
    return std::ranges::find(graph_.scalars, id) - graph_.scalars.begin();
  }

  void add_library_call(ValueId id) {
    const Node& node = graph_[id];
    LibraryCall call{node, {}, {{0, view(id)}}};
    for (const ValueId input : node.inputs) call.operands.push_back(view(input));
    if (node.op == Op::Attention && node.find("dropout") != nullptr) {
      call.draw = {scalar_index(node.inputs.end()[-2]), scalar_index(node.inputs.back())};
    }
    task_of_[id] = tasks_.size();
    tasks_.emplace_back(std::move(call));
  }

  void add_extra_result(ValueId id) {
    const Node& node = graph_[id];
    auto& call = std::get<LibraryCall>(tasks_[task_of_.at(node.inputs[0])]);
    call.results.emplace(node.attribute<int64_t>("index"), view(id));
  }

  Graph graph_;
  std::vector<Placement> placements_;
  Fusion fusion_;
  std::vector<Task> tasks_;
  std::map<ValueId, size_t> task_of_;  // for library calls
};

}  // namespace

Plan make_plan(const Graph& graph, const Donations& offered, AttentionSupport attention) {
  return Planner(prepare(graph, attention)).plan(offered);
}

}  // namespace torch_ort::runtime::cuda
