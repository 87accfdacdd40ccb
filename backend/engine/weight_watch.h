#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "runtime/executor.h"

namespace torch_ort::backend {

// The stamp (runtime/executor.h) of the input that a front end has this number for.
using StampOf = std::function<uint64_t(size_t slot)>;

// Finds the weights of a graph that have stopped changing.
class WeightWatch {
 public:
  bool is_empty() const { return weights_.empty(); }
  void add(size_t slot) { weights_.push_back({slot}); }

  // Call it for each run. It returns the slots of those that have been the same for long enough. A
  // weight that changes after that has to wait longer.
  graph::Ints observe(const StampOf& stamp_of) {
    graph::Ints steady;
    for (Weight& weight : weights_) {
      const uint64_t stamp = stamp_of(weight.slot);
      if (stamp == 0 || stamp != weight.stamp) {
        if (weight.repeats >= weight.patience)
          weight.patience = runtime::longer_patience(weight.patience);
        weight.stamp = stamp;
        weight.repeats = 0;
      } else if (++weight.repeats >= weight.patience) {
        steady.push_back(static_cast<int64_t>(weight.slot));
      }
    }
    return steady;
  }

 private:
  struct Weight {
    size_t slot;
    uint64_t stamp = 0;
    int64_t repeats = 0;
    int64_t patience = 3;
  };

  std::vector<Weight> weights_;
};

}  // namespace torch_ort::backend
