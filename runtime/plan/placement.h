#pragma once

#include <vector>

#include "runtime/plan/overwrites.h"
#include "runtime/plan/views.h"

namespace torch_ort::runtime::plan {

// Chooses every value's strides. A result follows the layout of its operands, so that a
// channels-last network has no layout copies, and one that becomes an output is placed right in
// that output's buffer. This appends a copy to the graph for each output where that cannot be.
// An output that is an offered input, changed in place, stays in that input's buffer.
std::vector<Placement> place_values(graph::Graph& graph, const Overwrites& overwrites,
                                    const Donations& offered, const Target& target);

}  // namespace torch_ort::runtime::plan
