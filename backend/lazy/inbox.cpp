#include "backend/lazy/inbox.h"

#include <atomic>
#include <iostream>
#include <mutex>
#include <utility>

#include "backend/fork_safe_mutex.h"

namespace torch_ort::backend {
namespace {

std::atomic<int64_t> full_inboxes = 0;

}  // namespace

// A warning could reach Python, which may have ended by now.
Inbox::~Inbox() {
  if (const Fault fault = take()) {
    std::cerr << "torch_ort: a thread ended before it met its error: " << fault->message << '\n';
  }
}

const std::shared_ptr<Inbox>& Inbox::of_this_thread() {
  thread_local const auto inbox = std::make_shared<Inbox>();
  return inbox;
}

bool Inbox::are_all_empty() { return full_inboxes.load(std::memory_order_relaxed) == 0; }

void Inbox::post(const Fault& fault, bool is_urgent) {
  const std::lock_guard lock(fork_safe_mutex<Inbox>());
  if (!fault_) ++full_inboxes;
  if (!fault_ || (is_urgent && !is_urgent_)) fault_ = fault;
  is_urgent_ = is_urgent_ || is_urgent;
}

Fault Inbox::take() {
  if (are_all_empty()) return nullptr;
  const std::lock_guard lock(fork_safe_mutex<Inbox>());
  if (fault_) --full_inboxes;
  is_urgent_ = false;
  return std::exchange(fault_, nullptr);
}

Fault Inbox::take_if_due() {
  if (are_all_empty()) return nullptr;
  std::unique_lock lock(fork_safe_mutex<Inbox>());
  const bool is_due = is_urgent_ || fault_.use_count() == 1;
  lock.unlock();
  return is_due ? take() : nullptr;
}

Fault Inbox::take_lack_of_memory() {
  if (are_all_empty()) return nullptr;
  std::unique_lock lock(fork_safe_mutex<Inbox>());
  const bool lacks_memory = fault_ && fault_->kind == graph::Check::Kind::Memory;
  lock.unlock();
  return lacks_memory ? take() : nullptr;
}

}  // namespace torch_ort::backend
