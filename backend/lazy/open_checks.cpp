#include "backend/lazy/open_checks.h"

#include <utility>

namespace torch_ort::backend {
namespace {

// An open run holds its graph. One that is this far behind has most likely finished.
constexpr size_t kMostRuns = 64;

}  // namespace

void OpenChecks::Run::close() const {
  if (early && early->are_clear()) return;
  for (const auto& [check, fault] : verdict->take_own_faults()) owners[check]->post(fault);
}

void OpenChecks::add(std::shared_ptr<Verdict> verdict, std::vector<std::shared_ptr<Inbox>> owners,
                     std::optional<Flags> early) {
  runs_.push_back({std::move(verdict), std::move(owners), std::move(early)});
  if (runs_.size() <= kMostRuns) return;
  runs_.front().close();
  runs_.pop_front();
}

void OpenChecks::send_statuses() const {
  for (const Run& run : runs_) run.verdict->send_status();
}

void OpenChecks::close_finished() {
  std::erase_if(runs_, [](const Run& run) {
    if (!run.verdict->is_known()) return false;
    run.close();
    return true;
  });
}

void OpenChecks::close() {
  for (const Run& run : std::exchange(runs_, {})) run.close();
}

}  // namespace torch_ort::backend
