#pragma once

#include <map>
#include <string>
#include <variant>
#include <vector>

#include "runtime/cuda/kernel/source.h"
#include "runtime/cuda/plan/attention_kernels.h"
#include "runtime/cuda/plan/cost.h"
#include "runtime/executor.h"

namespace torch_ort::runtime::cuda {

struct Launch {
  size_t kernel;  // in Plan::sources
  Geometry geometry;
  std::vector<Word> words;
};

struct TensorView {
  graph::TensorType type;
  Placement placement;
};

struct LibraryCall {
  graph::Node node;
  std::vector<TensorView> operands;
  std::map<size_t, TensorView> results;  // by index: the first, and the extra ones that are needed
  // Which scalars are the seed and the offset of its dropout. The host hands them to ATen.
  std::optional<std::pair<size_t, size_t>> draw;
};

struct Step {
  std::variant<Launch, LibraryCall> action;
  std::vector<BufferId> last_used;  // the buffers of Home::Library that can be freed after it
};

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

// A graph as a list of launches. Scratch memory starts with the scalars and then the status, so
// that one copy from the host sets the first and clears the second.
struct Plan {
  std::vector<std::string> sources;
  std::vector<Step> steps;
  std::vector<Buffer> buffers;  // by BufferId; the last is the status
  std::vector<Lifetime> lifetimes;
  int64_t scratch_bytes = 0;
  Cost cost;
  bool is_replayable = true;  // unless a call needs a scalar on the host
  Donations donations;

  const Buffer& status() const { return buffers.back(); }
};

Plan make_plan(const graph::Graph& graph, const Donations& offered = {},
               AttentionSupport attention = AttentionSupport::Full);

}  // namespace torch_ort::runtime::cuda
