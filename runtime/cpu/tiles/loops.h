#pragma once

#include "runtime/plan/body.h"

namespace torch_ort::runtime::cpu {

// A body whose axes are in the order of its loops, and as few as can be. There are at least two,
// and a tile spans the last two.
struct Nest {
  plan::Body body;
  bool transposes = false;  // some access is contiguous down a tile's rows
  // The kept axes, in the order in which they are gone through.
  std::vector<size_t> kept;
  std::vector<size_t> reduced;
};

Nest arrange_loops(plan::Body body);

}  // namespace torch_ort::runtime::cpu
