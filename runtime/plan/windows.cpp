#include "runtime/plan/windows.h"

#include "runtime/graph/ops.h"
#include "runtime/graph/simplify.h"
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

Value behind_reshapes(Value x) {
  while (x.node().op == Op::Reshape) x = x.input(0);
  return x;
}

std::optional<Value> add_padded(Value total, Value padded) {
  const Value write = behind_reshapes(padded);
  if (write.node().op != Op::StridedWrite) return std::nullopt;
  const Value zeros = behind_reshapes(write.input(0));
  const Value slice = write.input(1);
  if (zeros.node().op != Op::Expand || !is_constant(zeros.input(0), 0) ||
      2 * guess(slice.numel()) > guess(write.numel()) ||
      !always_equal(total.shape(), padded.shape())) {
    return std::nullopt;
  }
  const Layout layout{slice.shape(), write.node().sizes[0], write.node().sizes[1][0]};
  const Value memory = reshape(total, write.shape());
  const Value sum = read_strided(memory, layout) + slice;
  return reshape(write_strided(memory, sum, layout.strides, layout.offset), total.shape());
}

}  // namespace

std::optional<Value> add_into_window(const Node& node, const Values& inputs) {
  if (node.op != Op::Add) return std::nullopt;
  const auto sum = add_padded(inputs[0], inputs[1]);
  return sum ? sum : add_padded(inputs[1], inputs[0]);
}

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
