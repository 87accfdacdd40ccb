#pragma once

#include "runtime/executor.h"
#include "runtime/plan/tasks.h"

namespace torch_ort::runtime::plan {

struct Buffer {
  enum class Home : uint8_t {
    Unused,
    Input,    // `place` is the index of the input
    Output,   // or of the output,
    Scratch,  // or an offset in bytes
    Library,  // allocated by the library call that computes it
  };

  Home home = Home::Unused;
  int64_t place = 0;
  int64_t bytes = 0;
};

// Scratch memory starts with the scalars and then the status, so that one copy from the host sets
// the first and clears the second.
struct Memory {
  std::vector<Buffer> buffers;  // by BufferId; the last is the status
  std::vector<Lifetime> lifetimes;
  // For each step, the buffers of Home::Library that can be freed after it.
  std::vector<std::vector<BufferId>> last_used;
  int64_t scratch_bytes = 0;

  const Buffer& status() const { return buffers.back(); }
};

// Gives each buffer that the steps use a home. Those whose lives do not overlap share scratch.
Memory plan_memory(const graph::Graph& graph, const std::vector<Placement>& placements,
                   const std::vector<Task>& steps, const Target& target);

}  // namespace torch_ort::runtime::plan
