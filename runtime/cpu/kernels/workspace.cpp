#include "runtime/cpu/kernels/workspace.h"

#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <mutex>

namespace torch_ort::runtime::cpu {
namespace {

// Waking a thread and waiting for it takes a few thousand.
constexpr int64_t kFewestCycles = 12'000;

struct Pool {
  std::mutex mutex;
  std::multimap<int64_t, c10::DataPtr> spare;  // by count
};

Pool& pool() {
  static auto* const instance = new Pool();
  return *instance;
}

}  // namespace

int64_t cached_floats() {
  static const int64_t count =
      std::clamp<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), 1 << 18, 1 << 20) * 3 / 8 / 4;
  return count;
}

int64_t threads_for(int64_t cycles) {
  if (cycles < 2 * kFewestCycles || at::in_parallel_region()) return 1;
  return std::min<int64_t>(cycles / kFewestCycles, at::get_num_threads());
}

void share_out(int64_t count, int64_t threads, c10::function_ref<void(int64_t, int64_t)> work) {
  threads = std::min(threads, count);
  if (threads <= 1) return work(0, count);
  at::parallel_for(0, threads, 1, [&](int64_t first, int64_t end) {
    work(count * first / threads, count * end / threads);
  });
}

void* thread_memory(int64_t bytes) {
  thread_local c10::DataPtr memory;
  thread_local int64_t held = 0;
  if (held < bytes) {
    memory = c10::GetCPUAllocator()->allocate(bytes);
    held = bytes;
  }
  return memory.get();
}

Workspace::Workspace(int64_t count) : count_(count) {
  const std::lock_guard lock(pool().mutex);
  auto& spare = pool().spare;
  if (const auto found = spare.lower_bound(count); found != spare.end()) {
    count_ = found->first;
    memory_ = std::move(spare.extract(found).mapped());
    return;
  }
  // It takes the place of one that is too small, so there are no more than are borrowed at once.
  if (!spare.empty()) spare.erase(std::prev(spare.end()));
  memory_ = c10::GetCPUAllocator()->allocate(count * sizeof(float));
}

Workspace::~Workspace() {
  // A DataPtr that was moved from keeps its address.
  if (memory_.get_context() == nullptr) return;
  const std::lock_guard lock(pool().mutex);
  pool().spare.emplace(count_, std::move(memory_));
}

void Workspace::empty_cache() {
  const std::lock_guard lock(pool().mutex);
  pool().spare.clear();
}

}  // namespace torch_ort::runtime::cpu
