#pragma once

#include "runtime/graph/graph.h"

namespace torch_ort::runtime::plan {

// Computes a repeated expression once, unless that would keep a large value alive for longer.
// Checkpointing repeats work for the very purpose of freeing such values.
graph::Graph merge_near_duplicates(const graph::Graph& graph);

}  // namespace torch_ort::runtime::plan
