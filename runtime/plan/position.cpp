#include "runtime/plan/position.h"

#include <algorithm>
#include <numeric>

#include "runtime/graph/size_queries.h"

namespace torch_ort::runtime::plan {

using graph::Dim;
using graph::Shape;

bool always_equal(const Position& a, const Position& b) {
  const auto same = [](const Position::Term& x, const Position::Term& y) {
    return x.statement == y.statement && always_equal(x.step, y.step);
  };
  return std::ranges::equal(a.terms, b.terms, same) && always_equal(a.steps, b.steps) &&
         always_equal(a.offset, b.offset);
}

Position counting(const Domain& domain, bool kept, bool reduced) {
  Position position{.steps = Shape(domain.axes.size())};
  Dim step = 1;
  for (size_t axis = domain.axes.size(); axis-- > 0;) {
    if (!(domain.axes[axis].reduced ? reduced : kept)) continue;
    position.steps[axis] = step;
    step *= domain.axes[axis].size;
  }
  return position;
}

StridedMap::StridedMap(const Shape& sizes, const Shape& strides, Dim offset)
    : offset(std::move(offset)) {
  Dim unit = 1;
  for (size_t axis = sizes.size(); axis-- > 0;) {
    if (sizes[axis] == 1) continue;
    if (axes.empty() || !always_equal(strides[axis], axes.back().stride * axes.back().size)) {
      axes.push_back({1, strides[axis], unit});
    }
    axes.back().size *= sizes[axis];
    unit *= sizes[axis];
  }
}

// Each axis of the domain, and each term, has to move along one axis of the map, and never carry
// into the next.
std::variant<std::monostate, Position, Split> map_affinely(const StridedMap& map,
                                                           const Position& position,
                                                           const Domain& domain) {
  Position mapped{map.offset, Shape(position.steps.size())};
  if (map.axes.empty()) return mapped;

  Shape room;  // how far each axis of the map can still be moved
  for (const auto& [size, stride, unit] : map.axes) {
    const Dim start = position.offset / unit % size;
    room.push_back(size - 1 - start);
    mapped.offset += start * stride;
  }
  const auto axis_of = [&](const Dim& step) {
    size_t along = map.axes.size() - 1;
    while (along > 0 && !always_at_most(map.axes[along].unit, step)) --along;
    return along;
  };
  const auto map_step = [&](const Dim& step, const Dim& length) -> std::optional<Dim> {
    const size_t along = axis_of(step);
    const auto& [size, stride, unit] = map.axes[along];
    room[along] = room[along] - step / unit * (length - 1);
    if (!always_divides(unit, step) || !always_at_most(0, room[along])) return std::nullopt;
    return step / unit * stride;
  };

  for (size_t axis = 0; axis < position.steps.size(); ++axis) {
    const Dim& step = position.steps[axis];
    if (step == 0) continue;
    const Dim& length = domain.axes[axis].size;
    if (const auto mapped_step = map_step(step, length)) {
      mapped.steps[axis] = *mapped_step;
      continue;
    }
    const auto& [size, stride, unit] = map.axes[axis_of(step)];
    const Dim period = size * unit / step;
    if (!always_divides(unit, step) || !always_divides(step, size * unit) ||
        !always_at_most(2, period) || !always_at_most(period + 1, length) ||
        !always_divides(period, length)) {
      return {};
    }
    return Split{axis, period};
  }
  for (const auto& [statement, step, length] : position.terms) {
    const auto mapped_step = map_step(step, length);
    if (!mapped_step) return {};
    if (*mapped_step != 0) mapped.terms.push_back({statement, *mapped_step, length});
  }
  return mapped;
}

std::optional<Split> find_run(const StridedMap& map, const Position& position,
                              const Domain& domain) {
  constexpr int64_t kShortestRun = 8;
  const auto found =
      std::ranges::find_if(position.steps, [](const Dim& step) { return always_equal(step, 1); });
  const Dim& size = map.axes[0].size;
  if (found == position.steps.end() || !size.is_number()) return std::nullopt;
  const size_t axis = found - position.steps.begin();
  Shape multiples = position.steps;
  multiples[axis] = domain.axes[axis].size;
  multiples.push_back(position.offset);
  for (const Position::Term& term : position.terms) multiples.push_back(term.step);

  int64_t run = size.number();
  for (const Dim& each : multiples) run = std::gcd(run, guess(each));
  const auto is_multiple = [&](const Dim& each) { return always_divides(run, each); };
  if (run < kShortestRun || !std::ranges::all_of(multiples, is_multiple)) return std::nullopt;
  return Split{axis, run};
}

}  // namespace torch_ort::runtime::plan
