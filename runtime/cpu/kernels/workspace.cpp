#include "runtime/cpu/kernels/workspace.h"

#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <vector>

namespace torch_ort::runtime::cpu {
namespace {

// Waking a thread and waiting for it takes a few thousand.
constexpr int64_t kFewestCycles = 12'000;

// Looking at another thread's share is a miss in the cache.
constexpr int64_t kMostSharesTried = 4;

// Its pieces shrink, since only the last ones decide how long a thread waits.
class alignas(kCacheLine) Share {
 public:
  void assign(int64_t begin, int64_t end) {
    next_ = begin;
    end_ = end;
    least_ = divide_up(end - begin, 16);
  }

  void drain(int64_t thread, Piece work) {
    for (int64_t begin = next_; begin < end_;) {
      const int64_t end = std::min(end_, begin + std::max(least_, (end_ - begin) / 2));
      if (!next_.compare_exchange_weak(begin, end)) continue;
      work(thread, begin, end);
      begin = next_;
    }
  }

 private:
  std::atomic<int64_t> next_;
  int64_t end_ = 0;
  int64_t least_ = 0;
};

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

void balance(int64_t count, int64_t threads, Piece work) {
  threads = std::min(threads, count);
  if (threads <= 1) return work(0, 0, count);
  std::vector<Share> shares(threads);
  for (int64_t i = 0; i < threads; ++i) {
    shares[i].assign(count * i / threads, count * (i + 1) / threads);
  }
  at::parallel_for(0, threads, 1, [&](int64_t first, int64_t end) {
    const int64_t tried = std::min(threads, end - first - 1 + kMostSharesTried);
    for (int64_t i = 0; i < tried; ++i) shares[(first + i) % threads].drain(first, work);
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
