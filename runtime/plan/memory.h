#pragma once

#include "runtime/executor.h"
#include "runtime/plan/tasks.h"

namespace torch_ort::runtime::plan {

struct Buffer {
  enum class Home : uint8_t {
    Unused,
    Input,    // `place` is the index of the input
    Output,   // or of the output,
    Header,   // or an offset in bytes
    Scratch,  // its offset depends on the sizes: see scratch.h
    Library,  // allocated by the library call that computes it
  };

  Home home = Home::Unused;
  graph::Op op = graph::Op::Input;
  int64_t place = 0;
  graph::Dim bytes;
  // The scratch buffer that this one is written over, by the last body to read that.
  std::optional<BufferId> replaces;
};

// The header is the start of the scratch memory. It holds the scalars and then the status, so that
// one copy from the host sets the first and clears the second.
struct Memory {
  std::vector<Buffer> buffers;  // by BufferId; the last is the status
  // For each step, the buffers that it is the first and the last to use, apart from the header's.
  std::vector<std::vector<BufferId>> first_used;
  std::vector<std::vector<BufferId>> last_used;

  const Buffer& status() const { return buffers.back(); }
  int64_t header_bytes() const { return status().place + status().bytes.number(); }

  // `values` are those of the plan's sizes.
  std::vector<Lifetime> lifetimes(std::span<const int64_t> values) const;
  // How much lower the peak is if outputs are allocated at their first use, and the inputs that are
  // `spent` are freed at their last.
  int64_t saving(const std::vector<bool>& spent, std::span<const int64_t> values) const;
};

// Gives each buffer that the steps use a home.
Memory plan_memory(const graph::Graph& graph, const std::vector<Placement>& placements,
                   const std::vector<Task>& steps, const Target& target);

}  // namespace torch_ort::runtime::plan
