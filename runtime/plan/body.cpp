#include "runtime/plan/body.h"

#include <algorithm>
#include <map>
#include <utility>

#include "runtime/graph/size_queries.h"

namespace torch_ort::runtime::plan {
namespace {

using namespace graph;
using Kind = Statement::Kind;

// Evaluates values at positions. Views and gathers become index arithmetic on the way down to the
// loads.
class BodyBuilder {
 public:
  BodyBuilder(const PlannedGraph& planned, int group, const Domain& domain)
      : planned_(planned), graph_(planned.graph), group_(group), body_{domain} {}

  void write(const Write& write) {
    const Node& node = graph_[write.value];
    const bool per_row = numel(node.type) != body_.domain.total();
    const Position home = counting(body_.domain, true, !per_row);
    const Position to = destination(write, home);
    body_.stores.push_back({evaluate(write.value, home), write.to.buffer, to});
    if (!write.indices || !write.indices->may_skip) return;
    const int zero = add({.kind = Kind::Literal, .dtype = DType::Int64, .number = int64_t{0}});
    body_.stores.back().condition = add({Kind::Compute,
                                         DType::Bool,
                                         Op::LessOrEqual,
                                         {zero, evaluate(write.indices->value, home)}});
  }

  const std::optional<Split>& wanted_split() const { return split_; }
  Body take() { return std::move(body_); }

 private:
  int add(Statement statement) {
    const Position& position = statement.position;
    for (const Position::Term& term : position.terms) statement.operands.push_back(term.statement);
    for (size_t axis = 0; axis < position.steps.size(); ++axis) {
      if (position.steps[axis] != 0) statement.varies |= uint64_t{1} << axis;
    }
    for (const int operand : statement.operands) {
      statement.varies |= body_.statements[operand].varies;
      statement.pass = std::max(statement.pass, body_.statements[operand].pass);
    }
    body_.statements.push_back(std::move(statement));
    return static_cast<int>(body_.statements.size()) - 1;
  }

  int parameter(const Dim& size) {
    return add({.kind = Kind::Parameter, .dtype = DType::Int64, .size = size});
  }
  int index(const Position& at) {
    return add({.kind = Kind::Index, .dtype = DType::Int64, .position = at});
  }
  int arithmetic(Op op, int a, int b) { return add({Kind::Compute, DType::Int64, op, {a, b}}); }

  static void add_term(Position& position, const Position::Term& term) {
    if (term.step != 0 && term.length > 1) position.terms.push_back(term);
  }

  Position map(const StridedMap& strided, const Position& at) {
    if (strided.axes.size() == 1 && strided.axes[0].stride == 1) {
      Position shifted = at;
      shifted.offset += strided.offset;
      return shifted;
    }
    auto result = map_affinely(strided, at, body_.domain);
    if (auto* mapped = std::get_if<Position>(&result)) return std::move(*mapped);
    if (const auto* split = std::get_if<Split>(&result); split != nullptr && !split_)
      split_ = *split;

    return map_by_division(strided, at);
  }

  // Where the positions come in runs that the map keeps whole, only a run's start needs division.
  Position map_by_division(StridedMap strided, Position at) {
    Position mapped{strided.offset, Shape(at.steps.size())};
    if (const std::optional<Split> run = find_run(strided, at, body_.domain)) {
      if (!graph::always_equal(body_.domain.axes[run->axis].size, run->inner_size) && !split_)
        split_ = run;
      StridedMap::Axis& first = strided.axes[0];
      mapped.steps[run->axis] = first.stride;
      at.steps[run->axis] = 0;
      first = {first.size / run->inner_size, first.stride * run->inner_size, run->inner_size};
    }
    const int flat = index(at);
    for (const auto& [size, stride, unit] : strided.axes) {
      const int quotient = unit == 1 ? flat : arithmetic(Op::Div, flat, parameter(unit));
      add_term(mapped, {arithmetic(Op::Mod, quotient, parameter(size)), stride, size});
    }
    return mapped;
  }

  Position destination(const Write& write, const Position& at) {
    const auto& [buffer, strides, offset] = write.to;
    if (write.part) return map({write.whole, strides, offset}, map(*write.part, at));
    const Shape& shape = graph_[write.value].type.shape;
    if (!write.indices) return map({shape, strides, offset}, at);
    const auto [indices, axis, may_skip] = *write.indices;
    Shape others = strides;
    others[axis] = 0;
    Position to = map({shape, others, offset}, at);
    add_term(to, {evaluate(indices, at), strides[axis], write.whole[axis]});
    return to;
  }

  int evaluate(ValueId id, const Position& at) {
    for (const auto& [position, statement] : known_[id]) {
      if (always_equal(position, at)) return statement;
    }
    const int statement = is_loaded(id) ? load(id, at) : compute(graph_[id], at);
    known_[id].emplace_back(at, statement);
    return statement;
  }

  bool is_loaded(ValueId id) const {
    const int group = planned_.fusion.group_of[id];
    const Op op = graph_[id].op;
    return op == Op::Input || op == Op::Scalar || (group != Fusion::kNoGroup && group != group_);
  }

  int load(ValueId id, const Position& at) {
    const Placement& from = planned_.placements[id];
    return add({.kind = Kind::Load,
                .dtype = graph_[id].type.dtype,
                .position = map({graph_[id].type.shape, from.strides, from.offset}, at),
                .buffer = from.buffer});
  }

  int compute(const Node& node, const Position& at) {
    switch (node.op) {
      case Op::Constant:
        return add({.kind = Kind::Literal, .dtype = node.type.dtype, .number = node.literal()});
      case Op::Size: return parameter(node.sizes[0][0]);
      case Op::Range: return index(at);
      case Op::Philox: {
        const Position first{.steps = Shape(at.steps.size())};
        return add({Kind::Random,
                    node.type.dtype,
                    node.op,
                    {evaluate(node.inputs[0], first), evaluate(node.inputs[1], first)},
                    at});
      }
      case Op::Identity:
      case Op::Reshape: return evaluate(node.inputs[0], at);
      case Op::Gather: return gather(node, at);
      case Op::GatherElements: return gather_elements(node, at);
      default: break;
    }
    if (kind_of(node.op) == OpKind::View) return view(node, at);
    return kind_of(node.op) == OpKind::Reduction ? reduction(node, at) : elementwise(node, at);
  }

  int view(const Node& node, const Position& at) {
    const Shape& sizes = graph_[node.inputs[0]].type.shape;
    const Placement seen = view_of(node, sizes, {.strides = contiguous_strides(sizes)}).value();
    return evaluate(node.inputs[0], map({node.type.shape, seen.strides, seen.offset}, at));
  }

  int elementwise(const Node& node, const Position& at) {
    Statement statement{Kind::Compute, node.type.dtype, node.op};
    if (node.op == Op::Guard) statement.number = node.attribute<int64_t>("check");
    const Shape& result = node.type.shape;
    for (const ValueId input : node.inputs) {
      const Shape& sizes = graph_[input].type.shape;
      const Shape strides = broadcast_strides(sizes, contiguous_strides(sizes), result.size());
      statement.operands.push_back(evaluate(input, map({result, strides, 0}, at)));
    }
    return add(std::move(statement));
  }

  int gather(const Node& node, const Position& at) {
    const int64_t axis = node.attribute<int64_t>("axis");
    const Shape& data = graph_[node.inputs[0]].type.shape;
    const Dim inner = contiguous_strides(data)[axis];
    const Shape sizes{product(std::span(data).first(axis)), numel(graph_[node.inputs[1]].type),
                      inner};
    Position source = map({sizes, {data[axis] * inner, 0, 1}, 0}, at);
    add_term(source, {evaluate(node.inputs[1], map({sizes, {0, 1, 0}, 0}, at)), inner, data[axis]});
    return evaluate(node.inputs[0], source);
  }

  int gather_elements(const Node& node, const Position& at) {
    const int64_t axis = node.attribute<int64_t>("axis");
    const Shape& data = graph_[node.inputs[0]].type.shape;
    Shape strides = contiguous_strides(data);
    const Dim step = std::exchange(strides[axis], 0);
    Position source = map({node.type.shape, strides, 0}, at);
    add_term(source, {evaluate(node.inputs[1], at), step, data[axis]});
    return evaluate(node.inputs[0], source);
  }

  int reduction(const Node& node, const Position& at) {
    const Domain& domain = body_.domain;
    ensure(split_ || always_equal(at, counting(domain, true, false)),
           "a reduction is read outside of its row");
    Statement statement{Kind::Reduce, node.type.dtype, node.op};
    statement.operands.push_back(evaluate(node.inputs[0], counting(domain, true, true)));
    if (node.op == Op::ArgMax || node.op == Op::ArgMin) {
      statement.operands.push_back(index(counting(domain, false, true)));
    }
    const int id = add(std::move(statement));
    Statement& added = body_.statements[id];
    ++added.pass;
    for (size_t axis = 0; axis < domain.axes.size(); ++axis) {
      if (domain.axes[axis].reduced) added.varies &= ~(uint64_t{1} << axis);
    }
    return id;
  }

  const PlannedGraph& planned_;
  const Graph& graph_;
  int group_;
  Body body_;
  std::optional<Split> split_;
  std::map<ValueId, std::vector<std::pair<Position, int>>> known_;
};

}  // namespace

// The domain starts as coarse as it can be, and gains an axis only when some access needs it.
Body build_body(const PlannedGraph& planned, int group, Domain domain,
                const std::vector<Write>& writes) {
  while (true) {
    BodyBuilder builder(planned, group, domain);
    for (const Write& write : writes) builder.write(write);
    const auto& split = builder.wanted_split();
    if (!split) return builder.take();
    const auto axis = domain.axes.begin() + static_cast<std::ptrdiff_t>(split->axis);
    axis->size = axis->size / split->inner_size;
    domain.axes.insert(axis + 1, {split->inner_size, axis->reduced});
  }
}

}  // namespace torch_ort::runtime::plan
