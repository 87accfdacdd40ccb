#pragma once

#include <vector>

#include "runtime/graph/builder.h"
#include "runtime/plan/placement.h"

namespace torch_ort::runtime::plan {

// An anchor is a value that is computed in one place. Every other value floats: it is an
// expression that each kernel evaluates wherever it needs an element.
struct Anchors {
  std::vector<bool> is_anchor;
  std::vector<bool>
      needs_memory;       // because it is an output, a library call reads it or a write changes it
  std::vector<int> cost;  // of one element, down to the anchors and inputs that it reads
  std::vector<bool> frees_memory;  // it is the last to read large intermediates
};

// `x`, with a mark that makes it an anchor. Where it is a view or a wider copy, its source is.
graph::Value computed_once(graph::Value x);

Anchors choose_anchors(const graph::Graph& graph, const std::vector<Placement>& placements,
                       const Overwrites& overwrites, const Target& target);

}  // namespace torch_ort::runtime::plan
