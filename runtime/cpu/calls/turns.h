#pragma once

// How threads share the loop of a recurrent layer.
//
// Each keeps to its own samples if it can, and then they never meet. If the hidden weight does not
// fit a core's cache, or there are few samples, each keeps to some of the units too, and so to a
// part of that weight. They then meet after every turn.

#include <vector>

#include "runtime/cpu/calls/array.h"
#include "runtime/cpu/calls/panels.h"

namespace torch_ort::runtime::cpu {

class Turns {
 public:
  struct Share {
    Range samples;
    Range units;
  };

  // `weight` is (gates * hidden, hidden). Gradients go back through it.
  Turns(const Array& weight, int64_t steps, int64_t batch, bool is_backward);

  // Calls `work` for each share of each turn. It may read all units of the earlier turns.
  void run(int64_t turns, c10::function_ref<void(int64_t turn, Share share)> work) const;
  // The share's part of sums = outputs @ weight.T, or backward of outputs += sums @ weight.
  void multiply(int64_t turn, Share share, Matrix outputs, Matrix sums) const;

 private:
  Share share_at(int64_t index) const;

  int64_t batch_;
  int64_t hidden_;
  bool is_backward_;
  int64_t sample_parts_ = 1;
  int64_t unit_parts_ = 1;
  int64_t piece_width_;  // a gate's if the units are divided, and else that of all gates
  std::optional<Workspace> memory_;
  std::vector<Panels> pieces_;
};

}  // namespace torch_ort::runtime::cpu
