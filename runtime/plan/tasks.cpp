#include "runtime/plan/tasks.h"

#include <algorithm>

#include "runtime/plan/few_queries.h"
#include "runtime/plan/small_assemblies.h"

namespace torch_ort::runtime::plan {
namespace {

using namespace graph;
using Kind = Statement::Kind;

Dim bytes_moved(const Body& body) {
  const auto& axes = body.domain.axes;
  const auto bytes_at = [&](const Position& position, uint64_t varies, DType dtype) {
    Dim bytes = graph::info(dtype).bytes;
    for (size_t axis = 0; axis < axes.size(); ++axis) {
      if (position.steps[axis] != 0 || (varies >> axis & 1) != 0) bytes *= axes[axis].size;
    }
    return bytes;
  };
  Dim bytes = 0;
  for (const Statement& load : body.statements) {
    if (load.kind == Kind::Load) bytes += bytes_at(load.position, load.varies, load.dtype);
  }
  for (const Store& store : body.stores) {
    uint64_t varies = 0;
    for (const auto& term : store.position.terms) varies |= body.statements[term.statement].varies;
    bytes += bytes_at(store.position, varies, body.statements[store.statement].dtype);
  }
  return bytes;
}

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

Part part_of(const Body& body, std::unique_ptr<Routine> routine) {
  Part part{std::move(routine), bytes_moved(body)};
  for (const Store& store : body.stores) part.writes.push_back(store.buffer);
  for (const Statement& load : body.statements) {
    if (load.kind != Kind::Load) continue;
    part.reads.push_back(load.buffer);
    // A pointwise body loads an element before it stores it, and touches it at no other point.
    for (const Store& store : body.stores) {
      if (body.domain.reduces() || !always_equal(load.position, store.position)) {
        part.crossing.emplace(load.buffer, store.buffer);
      }
    }
  }
  return part;
}

Part part_of(const LibraryCall& call, std::unique_ptr<Routine> routine) {
  const BufferId result = call.results.at(0).placement.buffer;
  Part part{std::move(routine), bytes_of(call), {}, {result}};
  part.origins.ops.push_back({call.node.origin});
  part.flops = call.flops;
  for (const TensorView& operand : call.operands) {
    part.reads.push_back(operand.placement.buffer);
    part.crossing.emplace(operand.placement.buffer, result);
  }
  return part;
}

Parts alone(Part part) {
  Parts parts;
  parts.push_back(std::move(part));
  return parts;
}

class TaskMaker {
 public:
  TaskMaker(const PlannedGraph& planned, const Target& target)
      : graph_(planned.graph),
        placements_(planned.placements),
        fusion_(planned.fusion),
        target_(target) {}

  std::vector<Task> make() && {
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
      } else if (graph_[first].op == Op::StridedWrite || graph_[first].op == Op::Put) {
        add_partial_write(first);
      } else {
        add_kernel(index, group);
      }
    }
    for (Task& task : tasks_) {
      auto* call = std::get_if<LibraryCall>(&task);
      if (call == nullptr) continue;
      call->bytes = bytes_of(*call);
      if (target_.adopt != nullptr) call->routine = target_.adopt(*call);
    }
    return std::move(tasks_);
  }

 private:
  Part part(int group, const Domain& domain, const std::vector<Write>& writes,
            std::optional<ValueId> assembly = {}) const {
    const Body body = build_body({graph_, placements_, fusion_}, group, domain, writes);
    Part made = part_of(body, target_.generate(body, /*status=*/graph_.size()));
    made.origins = find_origins({graph_, placements_, fusion_}, group, writes, assembly);
    return made;
  }

  Part copy(ValueId assembly, const Write& write) const {
    const Shape& sizes = graph_[write.value].type.shape;
    return part(Fusion::kNoGroup, Domain::between(sizes, sizes), {write}, assembly);
  }

  bool is_in_place(ValueId id) const { return placements_[id].buffer != id; }

  void add_kernel(int index, const Group& group) {
    std::vector<Write> writes;
    for (const ValueId member : group.members) {
      if (fusion_.stored[member]) writes.push_back({member, placements_[member]});
    }
    tasks_.emplace_back(alone(part(index, group.domain, writes)));
  }

  void add_concat(ValueId id) {
    const int64_t axis = graph_[id].attribute<int64_t>("axis");
    Placement piece = placements_[id];
    Parts parts;
    for (const ValueId input : graph_[id].inputs) {
      parts.push_back(copy(id, {input, piece}));
      piece.offset += graph_[input].type.shape[axis] * piece.strides[axis];
    }
    tasks_.emplace_back(std::move(parts));
  }

  void add_partial_write(ValueId id) {
    const Node& node = graph_[id];
    if (!is_in_place(id)) tasks_.emplace_back(alone(copy(id, {node.inputs[0], placements_[id]})));
    if (node.op == Op::Put) {
      const Write::Indices indices{node.inputs[1], node.attribute<int64_t>("axis"),
                                   node.find(kMaySkip) != nullptr};
      tasks_.emplace_back(
          alone(copy(id, {node.inputs[2], placements_[id], {}, node.type.shape, indices})));
      return;
    }
    const StridedMap part(graph_[node.inputs[1]].type.shape, node.sizes[0], node.sizes[1][0]);
    tasks_.emplace_back(alone(copy(id, {node.inputs[1], placements_[id], part, node.type.shape})));
  }

  TensorView view(ValueId id) const { return {graph_[id].type, placements_[id]}; }

  size_t scalar_index(ValueId id) const {
    ensure(graph_[id].op == Op::Scalar, "a seed is not a scalar");
    return std::ranges::find(graph_.scalars, id) - graph_.scalars.begin();
  }

  void add_library_call(ValueId id) {
    const Node& node = graph_[id];
    LibraryCall call{node, {}, {{0, view(id)}}, is_in_place(id)};
    const LibraryOp* entry = target_.find(node.op);
    ensure(entry != nullptr, "an op is neither generated nor in the target's library");
    if (entry->flops != nullptr) call.flops = entry->flops(graph_, node);
    call.reads_on_host = node.find(kNeedsHost) != nullptr;
    for (const ValueId input : node.inputs) call.operands.push_back(view(input));
    if (attends_in_one_pass(node)) {
      tasks_.emplace_back(alone(part_of(call, target_.generate_attention(call))));
      return;
    }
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

  const Graph& graph_;
  const std::vector<Placement>& placements_;
  const Fusion& fusion_;
  const Target& target_;
  std::vector<Task> tasks_;
  std::map<ValueId, size_t> task_of_;  // for library calls
};

}  // namespace

std::vector<Task> make_tasks(const PlannedGraph& planned, const Target& target) {
  return TaskMaker(planned, target).make();
}

}  // namespace torch_ort::runtime::plan
