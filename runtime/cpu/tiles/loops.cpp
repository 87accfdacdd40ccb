#include "runtime/cpu/tiles/loops.h"

#include <algorithm>

#include "runtime/graph/size_queries.h"
#include "runtime/plan/accesses.h"

namespace torch_ort::runtime::cpu {
namespace {

using namespace plan;
using graph::Ints;

// A shorter row costs more to start than its elements do.
constexpr int64_t kShortestRow = 6;
constexpr int64_t kSmallestTile = 192;

std::vector<graph::Shape*> all_steps(Body& body) {
  std::vector<graph::Shape*> steps;
  for (Statement& statement : body.statements) {
    using enum Statement::Kind;
    if (statement.kind == Load || statement.kind == Index || statement.kind == Random) {
      steps.push_back(&statement.position.steps);
    }
  }
  for (Store& store : body.stores) steps.push_back(&store.position.steps);
  return steps;
}

// Keeps these axes, in this order.
void select_axes(Body& body, const Ints& order) {
  body.domain.axes = graph::permuted(body.domain.axes, order);
  for (graph::Shape* steps : all_steps(body)) *steps = graph::permuted(*steps, order);
  for (Statement& statement : body.statements) {
    const uint64_t earlier = std::exchange(statement.varies, 0);
    for (size_t axis = 0; axis < order.size(); ++axis) {
      statement.varies |= (earlier >> order[axis] & 1) << axis;
    }
  }
}

void merge_axes(Body& body) {
  auto& axes = body.domain.axes;
  const std::vector<graph::Shape*> steps = all_steps(body);
  Ints remaining;
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    const auto continues = [&](const graph::Shape* each) {
      return always_equal((*each)[remaining.back()], (*each)[axis] * axes[axis].size);
    };
    if (!remaining.empty() && axes[remaining.back()].reduced == axes[axis].reduced &&
        std::ranges::all_of(steps, continues)) {
      axes[axis].size *= axes[remaining.back()].size;
      remaining.pop_back();
    }
    remaining.push_back(static_cast<int64_t>(axis));
  }
  select_axes(body, remaining);
}

void add_outer_axis(Body& body) {
  body.domain.axes.insert(body.domain.axes.begin(), {1, false});
  for (graph::Shape* steps : all_steps(body)) steps->insert(steps->begin(), 0);
  for (Statement& statement : body.statements) statement.varies <<= 1;
}

void move_axis(Body& body, int64_t from, int64_t to) {
  Ints order = graph::axis_range(0, std::ssize(body.domain.axes));
  order.erase(order.begin() + from);
  order.insert(order.begin() + to, from);
  select_axes(body, order);
}

// The axis along which an access is contiguous, although it moves along the last one.
std::optional<int64_t> find_crossing_axis(const Body& body) {
  for (const MemoryAccess& access : accesses_of(body)) {
    const graph::Shape& steps = access.position->steps;
    if (guess(steps.back()) <= 1) continue;
    for (int64_t axis = 0; axis + 1 < std::ssize(steps); ++axis) {
      if (guess(steps[axis]) == 1) return axis;
    }
  }
  return std::nullopt;
}

}  // namespace

Nest arrange_loops(Body body) {
  const std::vector<size_t> order = axis_order(leading_access(body.domain, accesses_of(body)));
  select_axes(body, Ints(order.begin(), order.end()));
  merge_axes(body);
  while (body.domain.axes.size() < 2) add_outer_axis(body);

  const int64_t last = std::ssize(body.domain.axes) - 1;
  const auto length = [&](int64_t axis) { return guess(body.domain.axes[axis].size); };
  if (length(last) < kShortestRow) {
    int64_t longer = last - 1;
    while (longer >= 0 && length(longer) < kShortestRow) --longer;
    if (longer >= 0) move_axis(body, longer, last);
  }
  const std::optional<int64_t> crossing = find_crossing_axis(body);
  int64_t rows = last - 1;
  for (int64_t axis = last - 2; axis >= 0 && length(rows) * length(last) < kSmallestTile; --axis) {
    if (length(axis) > length(rows)) rows = axis;
  }
  move_axis(body, crossing.value_or(rows), last - 1);

  Nest nest{std::move(body), crossing.has_value()};
  const auto& axes = nest.body.domain.axes;
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    (axes[axis].reduced ? nest.reduced : nest.kept).push_back(axis);
  }
  // What the largest access does not move along goes fastest, so that it is read from the cache.
  const MemoryAccess leading = leading_access(nest.body.domain, accesses_of(nest.body));
  std::ranges::stable_partition(nest.kept, [&](size_t axis) { return leading.moves_along(axis); });
  return nest;
}

}  // namespace torch_ort::runtime::cpu
