#include "runtime/graph/strided.h"

#include <algorithm>
#include <optional>

#include "runtime/graph/ops.h"
#include "runtime/graph/size_queries.h"

namespace torch_ort::graph {
namespace {

// Views memory as nested blocks, one level for each stride, and slices the tensor out of them. The
// layout has no broadcast axes. This fails if its strides do not nest, as in overlapping windows.
std::optional<Value> read_by_slicing(Value memory, const Layout& layout) {
  const Ints order = layout.memory_order();
  Ints axes = order;
  std::erase_if(axes, [&](int64_t axis) { return layout.sizes[axis] == 1; });
  if (axes.empty()) {
    return reshape(narrow(flatten(memory), 0, layout.offset, 1), layout.sizes);
  }

  Shape blocks;
  Shape starts;
  Shape counts;
  Shape steps;
  Dim span = memory.numel();
  Dim offset = layout.offset;
  for (const int64_t axis : axes) {
    // The innermost level takes its stride as a step, which need not divide anything.
    const Dim unit = axis == axes.back() ? 1 : layout.strides[axis];
    const Dim step = axis == axes.back() ? layout.strides[axis] : 1;
    const Dim last = offset / unit + (layout.sizes[axis] - 1) * step;
    if (!always_divides(unit, span) || !always_at_most(last + 1, span / unit)) return std::nullopt;
    blocks.emplace_back(span / unit);
    starts.emplace_back(offset / unit);
    counts.emplace_back(layout.sizes[axis]);
    steps.emplace_back(step);
    offset = offset % unit;
    span = unit;
  }
  const Value part = slice(reshape(memory, blocks), starts, counts, steps);
  return transpose(reshape(part, permuted(layout.sizes, order)), inverse_permutation(order));
}

// For a tensor that lies at any offset of a larger memory, as a weight in a flat buffer does.
std::optional<Value> read_from_its_start(Value memory, const Layout& layout) {
  Dim span = 1;
  for (const int64_t axis : layout.memory_order()) {
    if (layout.sizes[axis] == 1) continue;
    span = layout.sizes[axis] * layout.strides[axis];
    break;
  }
  // The gap after its last row may be missing, and then the blocks start before the tensor.
  const Dim start = min(layout.offset, memory.numel() - span);
  if (!always_at_most(0, start)) return std::nullopt;
  return read_by_slicing(narrow(flatten(memory), 0, start, span),
                         {layout.sizes, layout.strides, layout.offset - start});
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

bool Layout::fills(const Dim& count) const {
  const Ints order = memory_order();
  Dim expected = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    if (sizes[*axis] != 1 && !always_equal(strides[*axis], expected)) return false;
    expected *= sizes[*axis];
  }
  return always_equal(expected, count) && always_equal(offset, 0);
}

Shape memory_shape(const Layout& layout, const Dim& count) {
  if (!layout.fills(count)) return {count};
  return permuted(layout.sizes, layout.memory_order());
}

Value read_strided(Value memory, const Layout& layout) {
  Builder& g = memory.builder();
  const Shape& shape = layout.sizes;
  if (product(shape) == 0) return full(g, {memory.dtype(), shape}, 0);

  Layout distinct = layout;
  for (size_t axis = 0; axis < layout.sizes.size(); ++axis) {
    if (layout.strides[axis] == 0) distinct.sizes[axis] = 1;
  }
  if (const auto view = read_by_slicing(memory, distinct)) return expand(*view, shape);
  if (const auto view = read_from_its_start(memory, distinct)) return expand(*view, shape);
  const Value positions = strided_positions(g, distinct.sizes, layout.strides, layout.offset);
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
