#pragma once

// How a body goes through memory, from which a target chooses the order of its loops.

#include "runtime/plan/body.h"

namespace torch_ort::runtime::plan {

struct MemoryAccess {
  const Position* position;
  int64_t item_bytes;
  uint64_t varies;  // a bit for each axis that it moves along, by a step or through an index

  bool moves_along(size_t axis) const { return (varies >> axis & 1) != 0; }
};

// A pointwise body lists its stores first, and a reduction its loads.
std::vector<MemoryAccess> accesses_of(const Body& body);

// The first of those that touch the most elements. Of these, one that goes by steps alone tells
// the most about memory.
const MemoryAccess& leading_access(const Domain& domain, const std::vector<MemoryAccess>& accesses);

// The axes in the memory order of an access, outermost first.
std::vector<size_t> axis_order(const MemoryAccess& access);

}  // namespace torch_ort::runtime::plan
