#include "runtime/graph/strided.h"

#include <algorithm>
#include <optional>

#include "runtime/graph/ops.h"

namespace torch_ort::graph {
namespace {

// Views memory as nested blocks, one level for each stride, and slices the tensor out of them. The
// layout has no broadcast axes. This fails if its strides do not nest, as in overlapping windows.
std::optional<Value> read_by_slicing(Value memory, const Layout& layout) {
  const Ints order = layout.memory_order();
  Ints axes = order;
  std::erase_if(axes, [&](int64_t axis) { return layout.sizes[axis] == 1; });
  if (axes.empty()) {
    return reshape(narrow(flatten(memory), 0, layout.offset, 1), to_shape(layout.sizes));
  }

  Shape blocks;
  Shape starts;
  Shape counts;
  Shape steps;
  int64_t span = memory.numel().number();
  int64_t offset = layout.offset;
  for (const int64_t axis : axes) {
    // The innermost level takes its stride as a step, which need not divide anything.
    const int64_t unit = axis == axes.back() ? 1 : layout.strides[axis];
    const int64_t step = layout.strides[axis] / unit;
    const int64_t last = offset / unit + (layout.sizes[axis] - 1) * step;
    if (span % unit != 0 || last >= span / unit) return std::nullopt;
    blocks.emplace_back(span / unit);
    starts.emplace_back(offset / unit);
    counts.emplace_back(layout.sizes[axis]);
    steps.emplace_back(step);
    offset %= unit;
    span = unit;
  }
  const Value part = slice(reshape(memory, blocks), starts, counts, steps);
  return transpose(reshape(part, to_shape(permuted(layout.sizes, order))),
                   inverse_permutation(order));
}

}  // namespace

Ints Layout::memory_order() const {
  // Axes of size 1 stay where they are. Their strides mean nothing, and must not change the graph.
  Ints order = axis_range(0, std::ssize(sizes));
  Ints moving = order;
  std::erase_if(moving, [&](int64_t axis) { return sizes[axis] == 1; });
  std::stable_sort(moving.begin(), moving.end(),
                   [&](int64_t a, int64_t b) { return strides[a] > strides[b]; });
  auto next = moving.begin();
  for (int64_t& axis : order) {
    if (sizes[axis] != 1) axis = *next++;
  }
  return order;
}

bool Layout::fills(int64_t count) const {
  const Ints order = memory_order();
  int64_t expected = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    if (sizes[*axis] != 1 && strides[*axis] != expected) return false;
    expected *= sizes[*axis];
  }
  return offset == 0 && expected == count;
}

Shape memory_shape(const Layout& layout, int64_t count) {
  if (!layout.fills(count)) return {count};
  return to_shape(permuted(layout.sizes, layout.memory_order()));
}

Value read_strided(Value memory, const Layout& layout) {
  Builder& g = memory.builder();
  const Shape shape = to_shape(layout.sizes);
  if (product(shape) == 0) return full(g, {memory.dtype(), shape}, 0);

  Layout distinct = layout;
  for (size_t axis = 0; axis < layout.sizes.size(); ++axis) {
    if (layout.strides[axis] == 0) distinct.sizes[axis] = 1;
  }
  if (const auto view = read_by_slicing(memory, distinct)) return expand(*view, shape);
  const Value positions =
      strided_positions(g, to_shape(distinct.sizes), to_shape(layout.strides), layout.offset);
  return expand(gather(flatten(memory), positions, 0), shape);
}

Value to_memory(Value value, const Layout& layout) {
  return transpose(value, layout.memory_order());
}

Value write_strided(Value memory, Value update, const Shape& strides, const Dim& offset) {
  return memory.builder().add(Op::StridedWrite, {memory, update}, memory.type(), {},
                              {strides, {offset}});
}

Value strided_positions(Builder& g, const Shape& sizes, const Shape& strides, const Dim& offset) {
  Value positions = g.size(offset);
  for (int64_t axis = 0; axis < std::ssize(sizes); ++axis) {
    if (sizes[axis] == 1) continue;
    positions = positions + coordinates(g, sizes, axis) * g.size(strides[axis]);
  }
  return reshape(positions, sizes);
}

}  // namespace torch_ort::graph
