#pragma once

#include <c10/core/Storage.h>

#include <memory>
#include <optional>
#include <vector>

#include "backend/engine/flags.h"
#include "runtime/graph/graph.h"

namespace torch_ort::backend {

class Verdict;

// A failed check. All that depends on one failure shares one pointer.
using Fault = std::shared_ptr<const graph::Check>;

// The run that computed a buffer, for as long as that run may turn out to have failed a check.
struct Origin {
  std::shared_ptr<Verdict> verdict;
  size_t output = 0;

  // Whether the buffer is already known to be right. This never waits for the device.
  bool is_sound() const;
  // The failed check that the buffer depends on, if there is one. This waits for the run.
  Fault fault() const;
};

// For a buffer that no run computed.
Origin failed_by(Fault fault);

// Which outputs of one run depend on a failed check, in that run or in an earlier one. Finding out
// means waiting for the device, so it is put off until a value is read.
class Verdict {
 public:
  // `inputs` has the origin of each input of the graph. Only its first `outputs` become tensors.
  // The thread that made the run must call this.
  Verdict(std::shared_ptr<const graph::Graph> graph, c10::Storage status,
          std::vector<Origin> inputs, size_t outputs);
  // For a run that did not take place: its one output stands for all, and has failed.
  explicit Verdict(Fault failure);
  Verdict(const Verdict&) = delete;
  Verdict& operator=(const Verdict&) = delete;
  ~Verdict();

  // Whether any that is known to have a fault is still alive, on any device.
  static bool any_has_failed();

  bool is_settled() const { return graph_ == nullptr; }
  // Whether it can be looked at without waiting for the device.
  bool is_known() const { return is_settled() || !status_ || status_.device().is_cpu(); }
  Fault fault(size_t output);
  // Starts sending the status to the host, so that later work does not hold it up.
  void send_status();
  // The run's own checks that failed, with their numbers, apart from those that an earlier failure
  // explains. A second call finds none.
  std::vector<std::pair<size_t, Fault>> take_own_faults();

 private:
  void take_kernel_errors();
  Fault own_fault_at(const graph::Node& node);
  void settle();
  void spread(std::vector<Fault>& causes);

  std::shared_ptr<const graph::Graph> graph_;
  c10::Storage status_;
  std::optional<Flags> flags_;                           // the status, once it is sent
  std::vector<std::pair<size_t, Fault>> kernel_faults_;  // by check: what kernels have raised
  std::vector<Origin> inputs_;
  size_t outputs_ = 0;
  int depth_ = 1;              // of the unsettled runs behind this one
  std::vector<Fault> faults_;  // by output; empty if nothing failed
  std::vector<std::pair<size_t, Fault>> own_faults_;
};

// Raises the exception that PyTorch has for this check.
[[noreturn]] void raise(const graph::Check& check);

}  // namespace torch_ort::backend
