#include "backend/device/pinned_memory.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <mutex>
#include <unordered_set>

#include "backend/engine/engine.h"
#include "backend/fork_safe_mutex.h"

namespace torch_ort::backend {
namespace {

class TrackingAllocator final : public c10::Allocator {
 public:
  // It is never destroyed: tensors may outlive any static object.
  static TrackingAllocator& get() {
    static auto* instance = new TrackingAllocator();
    return *instance;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(std::max<size_t>(bytes, 1));
    const std::lock_guard lock(fork_safe_mutex<TrackingAllocator>());
    live_.insert(data);
    return {data, data, release, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  bool owns(const void* data) {
    const std::lock_guard lock(fork_safe_mutex<TrackingAllocator>());
    return live_.contains(data);
  }

 private:
  static void release(void* data) {
    const std::lock_guard lock(fork_safe_mutex<TrackingAllocator>());
    get().live_.erase(data);
    c10::free_cpu(data);
  }

  std::unordered_set<const void*> live_;
};

}  // namespace

c10::Allocator* pinned_allocator() {
  return gpu_count() > 0 ? at::detail::getCUDAHooks().getPinnedMemoryAllocator()
                         : &TrackingAllocator::get();
}

bool is_pinned(const void* data) {
  return gpu_count() > 0 ? at::detail::getCUDAHooks().isPinnedPtr(data)
                         : TrackingAllocator::get().owns(data);
}

}  // namespace torch_ort::backend
