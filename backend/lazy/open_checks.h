#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "backend/lazy/inbox.h"

namespace torch_ort::backend {

// The runs with checks that no one has looked at yet. Looking at one posts each of its failures to
// the thread that recorded the op.
class OpenChecks {
 public:
  // `owners` has the inbox for each of the run's checks. If the `early` flags are clear, the run's
  // own need not be waited for.
  void add(std::shared_ptr<Verdict> verdict, std::vector<std::shared_ptr<Inbox>> owners,
           std::optional<Flags> early);
  bool is_empty() const { return runs_.empty(); }
  void send_statuses() const;
  // Looks at those that need no wait for the device.
  void close_finished();
  // Waits for them all.
  void close();

 private:
  struct Run {
    std::shared_ptr<Verdict> verdict;
    std::vector<std::shared_ptr<Inbox>> owners;
    std::optional<Flags> early;

    void close() const;
  };

  std::deque<Run> runs_;
};

}  // namespace torch_ort::backend
