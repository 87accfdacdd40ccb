#pragma once

// Gives each If and Loop its subgraphs.
//
// A trace runs through both branches, and once through a loop's body, so those nodes stand among
// all the others, before one of these:
//
//   If(condition, results of one branch..., results of the other...)
//   Loop(first condition, next condition, variables..., their next values...)
//
// Each variable is the result of a LoopVariable(first value). Both ops have the types of their
// results as the attributes kDtypes and kRanks. A node moves into a subgraph if nothing outside
// needs it. The subgraph reads all other values from the scopes around it.

#include "runtime/export/protos.h"

namespace torch_ort::runtime::exporting {

// `roots` are the values that must be in the outermost graph.
void nest_scopes(onnx::GraphProto& graph, const Names& roots);

}  // namespace torch_ort::runtime::exporting
