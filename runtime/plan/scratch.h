#pragma once

#include "runtime/plan/memory.h"

namespace torch_ort::runtime::plan {

// Where the intermediates are in the scratch memory, at one set of sizes.
struct Scratch {
  graph::Ints offsets;  // by BufferId
  int64_t bytes = 0;
};

// Buffers whose lives do not overlap share memory. This runs for each new set of sizes, so it needs
// no guard.
Scratch assign_scratch(const Memory& memory, std::span<const int64_t> values);

}  // namespace torch_ort::runtime::plan
