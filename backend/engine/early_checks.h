#pragma once

// A graph's checks as a small graph of their own, which runs first. A caller that must know of a
// failure waits only for that one, and so the GPU has work while Python goes on.

#include "runtime/graph/graph.h"

namespace torch_ort::backend {

// The same inputs, and one output that is true if any check would fail.
graph::Graph any_failure(const graph::Graph& graph);

// Whether it has a product or another op that takes long.
bool is_costly(const graph::Graph& graph);

}  // namespace torch_ort::backend
