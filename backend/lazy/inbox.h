#pragma once

#include <memory>

#include "backend/lazy/verdict.h"

namespace torch_ort::backend {

// The failure that a thread has caused and not yet been told of. Any thread may run a graph and
// find the failure, but only this one raises it without reading a failed tensor.
class Inbox {
 public:
  Inbox() = default;
  Inbox(const Inbox&) = delete;
  Inbox& operator=(const Inbox&) = delete;
  ~Inbox();

  static const std::shared_ptr<Inbox>& of_this_thread();
  static bool are_all_empty();

  // An urgent failure has cost an update, so no read would show it. The inbox keeps the earliest
  // urgent one, or else the earliest.
  void post(const Fault& fault, bool is_urgent = false);
  // Empties it, and returns what it held.
  Fault take();
  // The same, but a failure that is not urgent stays while reading some tensor can raise it.
  Fault take_if_due();
  // The same as take(), if it holds a lack of memory.
  Fault take_lack_of_memory();

 private:
  Fault fault_;
  bool is_urgent_ = false;
};

}  // namespace torch_ort::backend
