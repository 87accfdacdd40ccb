#pragma once

#include "runtime/graph/graph.h"

namespace torch_ort::runtime::exporting {

// Rewrites the nodes that an older opset spells differently. It throws a Refusal for a node that
// the opset lacks.
graph::Graph fit_opset(const graph::Graph& graph, int64_t opset);

}  // namespace torch_ort::runtime::exporting
