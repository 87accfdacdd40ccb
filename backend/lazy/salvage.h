#pragma once

// When a trace cannot get its memory, it is run in halves, and those in halves, until the ops that
// cannot get theirs are found. Those, and the ops that need their results, are left out. A tensor
// that such an op was to update keeps what it held, as it does when eager PyTorch raises. One that
// it was to make is lost.

#include <string>

#include "backend/lazy/open_checks.h"
#include "backend/lazy/trace_runner.h"

namespace torch_ort::backend {

class Salvage {
 public:
  // The trace is closed, and has just failed.
  Salvage(TraceRunner& runner, OpenChecks& checks, const Trace& trace, Retired& retired,
          const Damage& damage);

  void run_what_fits();
  // Leaves out all that has not run.
  void finish(const Origin& failure);

 private:
  struct Slot {
    size_t end_of_use = 0;  // one past the last op that has it
    // It lacks a write that was left out, so no later op may use it.
    bool is_stale = false;
    bool is_ruined = false;
    size_t done_until = 0;  // it already holds what the ops before this one were to leave in it
  };

  std::vector<size_t> choose(size_t begin, size_t end, std::vector<Slot>& slots) const;
  void leave_out(size_t op, std::vector<Slot>& slots) const;
  void note(const Damage& damage, std::span<const size_t> ops);
  void run(size_t begin, size_t end);
  void run_halves(size_t begin, size_t end);

  TraceRunner& runner_;
  OpenChecks& checks_;
  const Trace& trace_;
  Retired& retired_;
  std::vector<Slot> slots_;
  size_t next_op_ = 0;  // those before it have run, or were left out
};

// What a tensor has as its origin when its graph could not run.
Origin lost_to(const std::string& reason);

}  // namespace torch_ort::backend
