#pragma once

#include <map>
#include <set>

#include "runtime/executor.h"

namespace torch_ort::runtime::plan {

// The partial writes (views.h) that change the memory of their first operand, and so cost only what
// they write.
struct Overwrites {
  std::set<graph::ValueId> writes;
  // For each value whose memory is changed, the write that does so.
  std::map<graph::ValueId, graph::ValueId> overwritten_by;
  // Slices of those that are still needed afterwards, and so get a buffer of their own.
  std::set<graph::ValueId> rescued;
};

// A write is done in place if nothing later needs the old value, beyond a small slice. An input is
// written only if it has been offered.
Overwrites choose_overwrites(const graph::Graph& graph, const Donations& offered);

}  // namespace torch_ort::runtime::plan
