#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "backend/lazy/verdict.h"

namespace torch_ort::backend {

// The runs with checks that no one has looked at yet. One counts while a tensor depends on it.
class OpenChecks {
 public:
  // If the `early` flags are clear, the run's own need not be waited for.
  void add(const std::shared_ptr<Verdict>& verdict, std::optional<Flags> early);
  // This never waits for the device.
  bool is_empty();
  void send_statuses();
  // Waits for them all, and returns the earliest failure.
  std::optional<graph::Check> close();

 private:
  struct Run {
    std::weak_ptr<Verdict> verdict;
    std::optional<Flags> early;
  };

  std::vector<Run> runs_;
  size_t next_sweep_ = 0;
};

}  // namespace torch_ort::backend
