#pragma once

// A graph's checks as a small graph of their own, which runs first. A caller that must know of a
// failure waits only for that one, and so the GPU has work while Python goes on.

#include <optional>

#include "runtime/executor.h"

namespace torch_ort::backend {

// The same inputs, and one output that is true if any check would fail. Whether one of
// PyTorch's kernels will raise cannot be known ahead, so with such a check it is always true.
graph::Graph any_failure(const graph::Graph& graph);

// The same graph with one more input, which is that output. While it is true, each of the `written`
// outputs keeps the contents of its input, so the graph may be launched before the host has seen
// it. Returns nothing if a write cannot be held back at no cost.
std::optional<graph::Graph> with_writes_held(const graph::Graph& graph,
                                             const runtime::Donations& written);

// Whether it has a product or another op that takes long.
bool is_costly(const graph::Graph& graph);

}  // namespace torch_ort::backend
