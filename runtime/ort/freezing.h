#pragma once

#include <optional>
#include <vector>

#include "runtime/executor.h"

namespace torch_ort::runtime::ort {

// An input whose contents a session may take for constant.
struct Weight {
  size_t input;
  uint64_t stamp;
  const void* data;

  bool is_in(const Bindings& bindings) const {
    return !bindings.stamps.empty() && bindings.stamps[input] == stamp &&
           bindings.inputs[input] == data;
  }
};

using Weights = std::vector<Weight>;

// Watches the runs of a graph for weights that stay the same.
class WeightWatch {
 public:
  explicit WeightWatch(const graph::Graph& graph);

  bool has_candidates() const { return !candidates_.empty(); }
  // Returns the weights that have been the same in enough runs, and then starts again. It waits
  // four times as long each time, so weights that do change now and then cost little.
  std::optional<Weights> observe(const Bindings& bindings);

 private:
  struct Candidate {
    size_t input;
    int64_t bytes;
  };

  std::vector<Candidate> candidates_;
  Weights steady_;
  int64_t runs_ = 0;
  int64_t patience_ = 3;
};

}  // namespace torch_ort::runtime::ort
