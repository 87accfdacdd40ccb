#pragma once

#include <pthread.h>

#include <mutex>

namespace torch_ort::backend {

// One mutex for each Owner. No other thread holds it at a fork, so the child finds it unlocked, as
// a DataLoader's workers must. It is never destroyed: tensors may outlive any static object.
template <class Owner, class Mutex = std::mutex>
Mutex& fork_safe_mutex() {
  static Mutex* const mutex = [] {
    const auto unlock = [] { fork_safe_mutex<Owner, Mutex>().unlock(); };
    pthread_atfork([] { fork_safe_mutex<Owner, Mutex>().lock(); }, unlock, unlock);
    return new Mutex();
  }();
  return *mutex;
}

}  // namespace torch_ort::backend
