#pragma once

#include <pthread.h>

#include <mutex>

namespace torch_ort::backend {

// One mutex for each Owner. No other thread holds it at a fork, so the child finds it unlocked, as
// a DataLoader's workers must. It is never destroyed: tensors may outlive any static object.
template <class Owner>
std::mutex& fork_safe_mutex() {
  static std::mutex* const mutex = [] {
    const auto unlock = [] { fork_safe_mutex<Owner>().unlock(); };
    pthread_atfork([] { fork_safe_mutex<Owner>().lock(); }, unlock, unlock);
    return new std::mutex();
  }();
  return *mutex;
}

}  // namespace torch_ort::backend
