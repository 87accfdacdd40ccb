#pragma once

// A trace that cannot run whole is run in parts, and those in smaller parts, until the ops that
// stand in the way are found. Such an op lacks memory, or would write a failed value into a tensor
// that the program holds. It is left out. A tensor that it was to update keeps what it held, as it
// does when eager PyTorch raises, and one that it was to make is lost.

#include <functional>
#include <string>

#include "backend/lazy/trace_runner.h"

namespace torch_ort::backend {

struct Clearance {
  bool is_clear;  // no op will write a failed value over contents that the program holds
  bool covers_all_checks = false;  // so that the trace's own run need not be looked at
};

// Runs the checks of a closed trace that decide this, if they are cheap. Without `doubts_inputs`,
// no earlier run can turn out to have failed.
Clearance clear_updates(TraceRunner& runner, const Trace& trace, bool doubts_inputs);

class Stages {
 public:
  // Runs a part, and notes its checks.
  using RunPart = std::function<void(const Trace& part, Damage& damage)>;

  // The trace is closed.
  Stages(TraceRunner& runner, const Trace& trace, Retired& retired, RunPart run_part);

  // After a run of the whole trace has lacked memory.
  void note_lack_of_memory(const Damage& damage, const std::string& message);
  void run_what_can_run();
  // Leaves out all that has not run, and tells each thread that lacked memory.
  void finish();

 private:
  struct Slot {
    size_t end_of_use = 0;  // one past the last op that has it
    // It lacks a write that had no memory, so no later op may use it.
    bool is_stale = false;
    size_t stale_from = SIZE_MAX;  // the first of the ops that were left out
    bool is_ruined = false;
    size_t done_until = 0;  // it already holds what the ops before this one were to leave in it
    // An update failed. What the same thread went on to compute from the old contents fails too.
    Fault missed_update;
    const Inbox* missed_by = nullptr;
  };

  std::vector<size_t> choose(size_t begin, size_t end, std::vector<Slot>& slots) const;
  void leave_out(size_t op, std::vector<Slot>& slots) const;
  void note(const Damage& damage, std::span<const size_t> ops);
  Fault fault_read_by(size_t op) const;
  void fail(size_t op, const Fault& fault);
  void try_update(size_t op, const Trace& part);
  size_t middle_of_updates(size_t begin, size_t end) const;
  void run(size_t begin, size_t end);
  void run_halves(size_t begin, size_t end);

  TraceRunner& runner_;
  const Trace& trace_;
  Retired& retired_;
  RunPart run_part_;
  std::vector<Slot> slots_;
  size_t next_op_ = 0;  // those before it have run, or were left out
  std::optional<std::string> lack_of_memory_;
};

// What a tensor has as its origin when its graph could not run.
Origin lost_to(const std::string& reason);

}  // namespace torch_ort::backend
