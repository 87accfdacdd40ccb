#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "runtime/executor.h"

namespace torch_ort::runtime {

// The stamp (Bindings::stamps) of the input that the caller has this number for.
using StampOf = std::function<uint64_t(size_t slot)>;

// Finds the weights of a graph that have stopped changing.
class WeightWatch {
 public:
  bool is_empty() const { return weights_.empty(); }
  void add(size_t slot) { weights_.push_back({slot}); }

  // Call this for each run. It returns the slots of the weights that have stayed the same for long
  // enough. A weight that changes after that has to wait longer the next time.
  graph::Ints observe(const StampOf& stamp_of) {
    graph::Ints steady;
    for (Weight& weight : weights_) {
      const uint64_t stamp = stamp_of(weight.slot);
      if (stamp == 0 || stamp != weight.stamp) {
        weight.restart(stamp);
      } else if (++weight.repeats >= weight.patience) {
        steady.push_back(static_cast<int64_t>(weight.slot));
      }
    }
    return steady;
  }

  // Treats every weight as changed.
  void restart() {
    for (Weight& weight : weights_) weight.restart(0);
  }

 private:
  struct Weight {
    void restart(uint64_t new_stamp) {
      if (repeats >= patience) patience = longer_patience(patience);
      stamp = new_stamp;
      repeats = 0;
    }

    size_t slot;
    uint64_t stamp = 0;
    int64_t repeats = 0;
    int64_t patience = 3;
  };

  std::vector<Weight> weights_;
};

}  // namespace torch_ort::runtime
