#pragma once

#include "runtime/cpu/calls/array.h"
#include "runtime/plan/tasks.h"

namespace torch_ort::runtime::cpu {

// A TopK that keeps a whole axis of float32, float64 or int64. A radix sort does that several times
// as fast as ATen's merge sort.
bool is_whole_sort(const plan::LibraryCall& call);
void sort(const graph::Node& node, Arrays arrays);

}  // namespace torch_ort::runtime::cpu
