#pragma once

#include "runtime/plan/target.h"

namespace torch_ort::runtime::plan {

// A graph of simple ops and of the target's library calls, in the sizes that suit the target.
graph::Graph prepare(graph::Graph graph, const Target& target);

}  // namespace torch_ort::runtime::plan
