#pragma once

// When each value is needed, in the order in which the ops were recorded. The passes that move or
// merge work ask this, so that they need no more memory than that order does.

#include <vector>

#include "runtime/graph/graph.h"

namespace torch_ort::runtime::plan {

struct Timeline {
  explicit Timeline(const graph::Graph& graph);

  // Whether a library call or an assembly stands after one node and before another. What is alive
  // then has to be in memory.
  bool has_call_between(graph::ValueId first, graph::ValueId second) const {
    return second > first && calls_before[second] > calls_before[first + 1];
  }

  // The last node that reads it, directly or through views. For an output it is past the last.
  std::vector<graph::ValueId> last_use;
  std::vector<int> calls_before;
};

// Whether this much memory matters more than a launch.
bool is_large(const graph::Dim& bytes);

}  // namespace torch_ort::runtime::plan
