#pragma once

#include <vector>

#include "runtime/plan/anchors.h"
#include "runtime/plan/domain.h"

namespace torch_ort::runtime::plan {

// Anchors (anchors.h) that are computed together. A library call or an assembly is alone in its
// group, and any other group becomes one kernel.
struct Group {
  std::vector<graph::ValueId> members;
  Domain domain;
};

struct Fusion {
  static constexpr int kNoGroup = -1;

  std::vector<Group> groups;  // in an order in which they can run; some are empty
  std::vector<int> group_of;  // kNoGroup for inputs and floating values
  std::vector<bool> stored;
};

Fusion fuse(const graph::Graph& graph, Anchors anchors, const Overwrites& overwrites);

}  // namespace torch_ort::runtime::plan
