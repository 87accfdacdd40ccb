#include "backend/lazy/open_checks.h"

#include <utility>

namespace torch_ort::backend {

void OpenChecks::add(const std::shared_ptr<Verdict>& verdict, std::optional<Flags> early) {
  if (runs_.size() >= next_sweep_ && !is_empty()) next_sweep_ = 2 * runs_.size();
  runs_.push_back({verdict, std::move(early)});
}

bool OpenChecks::is_empty() {
  std::erase_if(runs_, [](const Run& run) {
    const auto verdict = run.verdict.lock();
    return !verdict || !verdict->may_have_own_fault();
  });
  return runs_.empty();
}

void OpenChecks::send_statuses() {
  for (const Run& run : runs_) {
    if (const auto verdict = run.verdict.lock()) verdict->send_status();
  }
}

std::optional<graph::Check> OpenChecks::close() {
  std::optional<graph::Check> earliest;
  for (const Run& run : std::exchange(runs_, {})) {
    const auto verdict = run.verdict.lock();
    if (!verdict || (run.early && run.early->are_clear())) continue;
    const graph::Check* fault = verdict->own_fault();
    if (fault != nullptr && !earliest) earliest = *fault;
  }
  return earliest;
}

}  // namespace torch_ort::backend
