#pragma once

// Tells which calls write what outlives a training step, such as a running mean. Eager PyTorch
// would not have come to those after a bad index, so the tape looks at its checks first.

#include "backend/lazy/call_facts.h"

namespace torch_ort::backend {

class StateWatch {
 public:
  using Results = std::span<LazyStorage* const>;

  // Whether autograd has kept an op since the last read.
  bool is_training() const { return is_training_; }
  bool updates_state(const CallFacts& call, Results results) const;
  // For a call whose own check may fail once it has written.
  bool updates_state_at_indices(const CallFacts& call, Results results) const;

  void note_call(const CallFacts& call) { is_training_ = is_training_ || call.is_differentiated; }
  // The trace's last op has checks.
  void note_checks(const Trace& trace);
  void note_cut() { slots_at_check_ = 0; }
  void note_read() { is_training_ = false; }

 private:
  bool is_training_ = false;
  size_t slots_at_check_ = 0;  // that the trace had at its last op with checks
};

}  // namespace torch_ort::backend
