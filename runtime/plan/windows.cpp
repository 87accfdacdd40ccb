#include "runtime/plan/windows.h"

#include "runtime/graph/ops.h"
#include "runtime/graph/size_queries.h"
#include "runtime/graph/strided.h"
#include "runtime/plan/position.h"
#include "runtime/plan/views.h"

namespace torch_ort::runtime::plan {
namespace {

using namespace graph;

// Where `view` is, if it is made by views from `base`, which is at `place`.
std::optional<Placement> locate(Value view, Value base, const Placement& place) {
  if (view.id() == base.id()) return place;
  if (kind_of(view.node().op) != OpKind::View) return std::nullopt;
  const auto input = locate(view.input(0), base, place);
  return input ? view_of(view.node(), view.input(0).shape(), *input) : std::nullopt;
}

std::optional<Value> write_elements(Value memory, Value inner, const Placement& window) {
  const Value update = inner.input(1);
  Domain domain;
  Position position{inner.node().sizes[1][0], inner.node().sizes[0]};
  for (int64_t axis = 0; axis < update.rank(); ++axis) {
    domain.axes.push_back({update.size(axis), false});
    if (update.size(axis) == 1) position.steps[axis] = 0;
  }
  const auto mapped =
      map_affinely({inner.shape(), window.strides, window.offset}, position, domain);
  const auto* found = std::get_if<Position>(&mapped);
  if (found == nullptr) return std::nullopt;
  return write_strided(memory, update, found->steps, found->offset);
}

Value scatter_elements(Value memory, Value inner, Placement window) {
  Builder& g = memory.builder();
  const Node& node = inner.node();
  const Value indices = inner.input(1);
  const Dim step = std::exchange(window.strides[node.attribute<int64_t>("axis")], 0);
  const Value positions =
      strided_positions(g, indices.shape(), window.strides, window.offset) + indices * g.size(step);
  if (node.op == Op::Put) {
    const Values flat{flatten(memory), flatten(positions), flatten(inner.input(2))};
    return reshape(g.add(Op::Put, flat, flat[0].type(), {{"axis", int64_t{0}}}), memory.shape());
  }
  const bool combines = node.find("reduction") != nullptr;
  g.use_settings(node.settings);
  return reshape(scatter(flatten(memory), flatten(positions), flatten(inner.input(2)), 0,
                         combines ? node.attribute<std::string>("reduction") : ""),
                 memory.shape());
}

}  // namespace

std::optional<Value> write_through_window(Builder& /*g*/, const Node& node, const Values& inputs) {
  if (node.op != Op::StridedWrite) return std::nullopt;
  const Value memory = inputs[0];
  const Value update = inputs[1];
  Value inner = update;
  while (only_reorders(inner.node().op)) inner = inner.input(0);
  if (!is_partial_write(inner.node().op)) return std::nullopt;

  const Value base = memory.node().op == Op::Reshape ? memory.input(0) : memory;
  const auto window = locate(inner.input(0), base, {.strides = contiguous_strides(base.shape())});
  if (!window) return std::nullopt;
  const auto written = locate(update, inner, *window);
  if (!written || !always_equal(written->offset, node.sizes[1][0]) ||
      !are_same_strides(update.shape(), written->strides, node.sizes[0])) {
    return std::nullopt;
  }
  if (inner.node().op == Op::StridedWrite) return write_elements(memory, inner, *window);
  return scatter_elements(memory, inner, *window);
}

}  // namespace torch_ort::runtime::plan
