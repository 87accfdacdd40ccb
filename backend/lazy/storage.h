#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/COWDeleter.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>

#include "backend/lazy/verdict.h"

namespace torch_ort::backend {

inline constexpr c10::DeviceType kOrt = c10::DeviceType::PrivateUse1;
inline constexpr c10::DeviceIndex kMaxDevices = 8;

void check_device_index(int64_t index);

class Recipe;

// What stands behind the data pointer of an "ort" storage. That pointer is unique and stable, for
// those who tell storages apart by it, but there is no memory at its address.
class LazyStorage : public c10::intrusive_ptr_target {
 public:
  static constexpr int32_t kNoSlot = -1;

  LazyStorage(c10::DeviceIndex device, size_t bytes) : device(device), bytes(bytes) {}
  LazyStorage(const LazyStorage&) = delete;
  LazyStorage& operator=(const LazyStorage&) = delete;
  ~LazyStorage() override;
  // A recipe refers to its storages weakly, which puts their destruction off until it is gone.
  void release_resources() override { recipe.reset(); }

  // The real memory. It is null until something needs it, and stale while a write is pending.
  const c10::Storage& buffer() const { return buffer_; }
  c10::Storage exchange_buffer(c10::Storage buffer);
  // Whether it has never held anything, apart from what pending ops write. One whose graph failed
  // has no buffer either, but is an input of later graphs, so that the failure spreads.
  bool is_blank() const { return !buffer_ && !origin.verdict; }
  // Whether a cpu or cuda tensor of the user's is on the buffer. Then the buffer must stay, be up
  // to date after every op, and be taken to change at any time.
  bool is_shared() const { return was_shared_ && (is_borrowed_ || buffer_.use_count() > 1); }
  // Memory that is borrowed from outside PyTorch may have users that cannot be counted.
  void share(bool is_borrowed = false) {
    if (is_borrowed) is_borrowed_ = true;
    was_shared_ = true;
  }
  // A number that stands for the buffer's contents, until they are changed. It is 0 if it is
  // shared.
  uint64_t stamp();
  void note_change() { stamp_.store(0, std::memory_order_release); }

  const c10::DeviceIndex device;
  const size_t bytes;
  std::atomic<bool> referenced = true;  // by a tensor, as opposed to only by the tape
  // Its place among the storages that are, which has a lock of its own.
  const void* address = nullptr;
  LazyStorage* older = nullptr;
  LazyStorage* newer = nullptr;
  bool is_indexed = false;

  // These, and the buffer, are guarded by the lock of the device's tape.
  Origin origin;
  int32_t slot = kNoSlot;          // in the pending trace
  std::shared_ptr<Recipe> recipe;  // if its contents are only that so far; see recipe.h
  // Waits for a collective that is under way in the buffer. Null if there is none.
  std::unique_ptr<std::function<void()>> wait_for_contents;

 private:
  c10::Storage buffer_;
  std::atomic<bool> was_shared_ = false;
  std::atomic<bool> is_borrowed_ = false;
  std::atomic<uint64_t> stamp_ = 0;
};

// One that has never been used, and is not 0.
uint64_t new_stamp();

LazyStorage& lazy_storage(const c10::Storage& storage);
inline LazyStorage& lazy_storage(const at::Tensor& tensor) {
  return lazy_storage(tensor.storage());
}

// Storages that are made from now on have this address or a higher one.
const void* next_address();
// Null if no tensor refers to a storage with this address.
LazyStorage* storage_at(const void* address);

c10::DataPtr new_data_ptr(c10::DeviceIndex device, size_t bytes);
// For describing the storage to a trace. It neither keeps it alive, nor counts as a tensor's.
c10::DataPtr borrowed_data_ptr(LazyStorage& storage);
// PyTorch can share a data pointer between clones only if its context is its address.
void allow_clones(const c10::Storage& storage);

// Before a write. A copy-on-write storage, as from `torch._lazy_clone`, gets contents of its own.
inline void stop_sharing_clones(const c10::Storage& storage) {
  if (storage.data_ptr().get_deleter() != c10::impl::cow::cow_deleter) return;
  const c10::DeviceGuard guard(storage.device());
  storage.mutable_data_ptr();
}

// How much of its storage a tensor needs.
size_t extent_in_bytes(const at::Tensor& tensor);

// The bytes in the buffers of a device's storages.
struct MemoryUse {
  std::atomic<int64_t> current;
  std::atomic<int64_t> peak;
};

MemoryUse& memory_use(c10::DeviceIndex device);

}  // namespace torch_ort::backend
