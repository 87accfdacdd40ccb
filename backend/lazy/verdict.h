#pragma once

#include <c10/core/Storage.h>

#include <memory>
#include <optional>
#include <vector>

#include "backend/engine/flags.h"
#include "runtime/graph/graph.h"

namespace torch_ort::backend {

class Verdict;

// The run that computed a buffer, for as long as that run may turn out to have failed a check.
struct Origin {
  std::shared_ptr<Verdict> verdict;
  size_t output = 0;

  // Whether the buffer is already known to be right. This never waits for the device.
  bool is_sound() const;
  // The failed check that the buffer depends on, if there is one. This waits for the run.
  const graph::Check* fault() const;
};

// Which outputs of one run depend on a failed check, in that run or in an earlier one. Finding out
// means waiting for the device, so it is put off until a value is read.
class Verdict {
 public:
  // `inputs` has the origin of each input of the graph.
  Verdict(std::shared_ptr<const graph::Graph> graph, c10::Storage status,
          std::vector<Origin> inputs);
  // For a run that did not take place: its one output stands for all, and has failed.
  explicit Verdict(graph::Check failure);
  Verdict(const Verdict&) = delete;
  Verdict& operator=(const Verdict&) = delete;
  ~Verdict();

  // Whether any that is known to have a fault is still alive, on any device.
  static bool any_has_failed();

  bool is_settled() const { return graph_ == nullptr; }
  const graph::Check* fault(size_t output);
  // Starts sending the status to the host, so that later work does not hold it up.
  void send_status();
  // The earliest of the run's own checks that failed, and that an output depends on.
  const graph::Check* own_fault();
  bool may_have_own_fault() const { return !is_settled() || own_fault_; }

 private:
  void settle();
  void spread(std::vector<const graph::Check*>& causes);

  std::shared_ptr<const graph::Graph> graph_;
  c10::Storage status_;
  std::optional<Flags> flags_;  // the status, once it is sent
  std::vector<Origin> inputs_;
  int depth_ = 1;                                    // of the unsettled runs behind this one
  std::vector<std::optional<graph::Check>> faults_;  // by output; empty if nothing failed
  std::optional<graph::Check> own_fault_;
};

// Raises the exception that PyTorch has for this check.
[[noreturn]] void raise(const graph::Check& check);

}  // namespace torch_ort::backend
