#include "runtime/plan/position.h"

namespace torch_ort::runtime::plan {

using graph::Ints;

Position counting(const Domain& domain, bool kept, bool reduced) {
  Position position{.steps = Ints(domain.axes.size())};
  int64_t step = 1;
  for (size_t axis = domain.axes.size(); axis-- > 0;) {
    if (!(domain.axes[axis].reduced ? reduced : kept)) continue;
    position.steps[axis] = step;
    step *= domain.axes[axis].size;
  }
  return position;
}

StridedMap::StridedMap(const Ints& sizes, const Ints& strides, int64_t offset) : offset(offset) {
  int64_t unit = 1;
  for (size_t axis = sizes.size(); axis-- > 0;) {
    if (sizes[axis] == 1) continue;
    if (axes.empty() || strides[axis] != axes.back().stride * axes.back().size) {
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
  Position mapped{map.offset, Ints(position.steps.size())};
  if (map.axes.empty()) return mapped;

  Ints room;  // how far each axis of the map can still be moved
  for (const auto& [size, stride, unit] : map.axes) {
    const int64_t start = position.offset / unit % size;
    room.push_back(size - 1 - start);
    mapped.offset += start * stride;
  }
  const auto axis_of = [&](int64_t step) {
    size_t along = map.axes.size() - 1;
    while (map.axes[along].unit > step) --along;
    return along;
  };
  const auto map_step = [&](int64_t step, int64_t length) -> std::optional<int64_t> {
    const size_t along = axis_of(step);
    const auto& [size, stride, unit] = map.axes[along];
    room[along] -= step / unit * (length - 1);
    if (step % unit != 0 || room[along] < 0) return std::nullopt;
    return step / unit * stride;
  };

  for (size_t axis = 0; axis < position.steps.size(); ++axis) {
    const int64_t step = position.steps[axis];
    if (step == 0) continue;
    const int64_t length = domain.axes[axis].size;
    if (const auto mapped_step = map_step(step, length)) {
      mapped.steps[axis] = *mapped_step;
      continue;
    }
    const auto& [size, stride, unit] = map.axes[axis_of(step)];
    const int64_t period = size * unit / step;
    if (step % unit != 0 || size * unit % step != 0 || period >= length || length % period != 0)
      return {};
    return Split{axis, period};
  }
  for (const auto& [statement, step, length] : position.terms) {
    const auto mapped_step = map_step(step, length);
    if (!mapped_step) return {};
    if (*mapped_step != 0) mapped.terms.push_back({statement, *mapped_step, length});
  }
  return mapped;
}

}  // namespace torch_ort::runtime::plan
