#pragma once

#include "runtime/cpu/calls/array.h"
#include "runtime/plan/target.h"

namespace torch_ort::runtime::cpu {

// BagSums, which only this executor has as a call.
plan::LibraryOp sums_of_bags();
void sum_bags(const graph::Node& node, Arrays arrays);

}  // namespace torch_ort::runtime::cpu
