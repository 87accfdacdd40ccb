#include "runtime/cuda/kernel/position.h"

namespace torch_ort::runtime::cuda {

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

// Each axis of the domain has to move along one axis of the map, and never carry into the next.
std::variant<std::monostate, Position, Split> map_affinely(const StridedMap& map,
                                                           const Position& position,
                                                           const Domain& domain) {
  Position mapped{map.offset, Ints(position.steps.size())};
  if (map.axes.empty()) return mapped;
  if (position.dynamic != Position::kNone) return {};

  Ints furthest;
  for (const auto& [size, stride, unit] : map.axes) {
    furthest.push_back(position.offset / unit % size);
    mapped.offset += furthest.back() * stride;
  }
  for (size_t axis = 0; axis < position.steps.size(); ++axis) {
    const int64_t step = position.steps[axis];
    if (step == 0) continue;
    size_t along = map.axes.size() - 1;
    while (map.axes[along].unit > step) --along;
    const auto& [size, stride, unit] = map.axes[along];
    if (step % unit != 0) return {};

    const int64_t pace = step / unit;
    const int64_t length = domain.axes[axis].size;
    if (pace * (length - 1) >= size) {
      if (size % pace != 0 || length % (size / pace) != 0) return {};
      return Split{axis, size / pace};
    }
    furthest[along] += pace * (length - 1);
    if (furthest[along] >= size) return {};
    mapped.steps[axis] = pace * stride;
  }
  return mapped;
}

}  // namespace torch_ort::runtime::cuda
