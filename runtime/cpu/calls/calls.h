#pragma once

// The float32 calls that the CPU executor makes itself. ATen has all the others.

#include "runtime/plan/tasks.h"

namespace torch_ort::runtime::cpu {

// Null if ATen is to make the call.
std::unique_ptr<plan::Routine> adopt(const plan::LibraryCall& call);

}  // namespace torch_ort::runtime::cpu
