#pragma once

// The calls that the CPU executor makes itself. ATen has all the others.

#include "runtime/plan/tasks.h"

namespace torch_ort::runtime::cpu {

// Whether the products of this type are ours.
bool multiplies_in(graph::DType dtype);

// Those that no other executor has as calls.
std::vector<plan::LibraryOp> own_ops();

// Null if ATen is to make the call.
std::unique_ptr<plan::Routine> adopt(const plan::LibraryCall& call);
// For attention in one pass (plan/few_queries.h).
std::unique_ptr<plan::Routine> adopt_few_queries(const plan::LibraryCall& call);

}  // namespace torch_ort::runtime::cpu
