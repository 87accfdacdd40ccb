#include "backend/lazy/storage.h"

#include <ATen/EmptyTensor.h>

#include <array>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <utility>

#include "backend/fork_safe_mutex.h"
#include "runtime/run/frozen_weights.h"

namespace torch_ort::backend {
namespace {

// For a few instructions, twice in the life of each tensor. Unlocking is a plain store.
class BriefLock {
 public:
  void lock() {
    while (is_held_.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
  }
  void unlock() { is_held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> is_held_ = false;
};

// The storages that tensors refer to. Pickling, PyTorch's older file format and copy-on-write
// know a storage only by its address. That is rare, so this is a list, which is quick to join, and
// a search first indexes those that have joined since the last.
class Referenced {
 public:
  static Referenced& get() {
    static auto* instance = new Referenced();  // tensors may outlive any static object
    return *instance;
  }

  // Gives it an address, from a range that no process can map and that repeats only after 4 EiB.
  void* add(LazyStorage& storage) {
    constexpr uint64_t kGranule = 512;
    const std::lock_guard lock(fork_safe_mutex<Referenced, BriefLock>());
    void* address = unused();
    used_ += (storage.bytes / kGranule + 1) * kGranule;
    storage.address = address;
    storage.older = std::exchange(newest_, &storage);
    if (storage.older != nullptr) storage.older->newer = &storage;
    return address;
  }

  const void* next() const {
    const std::lock_guard lock(fork_safe_mutex<Referenced, BriefLock>());
    return unused();
  }

  void remove(const LazyStorage& storage) {
    const std::lock_guard lock(fork_safe_mutex<Referenced, BriefLock>());
    if (storage.is_indexed) index_.erase(storage.address);
    (storage.newer == nullptr ? newest_ : storage.newer->older) = storage.older;
    if (storage.older != nullptr) storage.older->newer = storage.newer;
  }

  LazyStorage* find(const void* address) {
    const std::lock_guard lock(fork_safe_mutex<Referenced, BriefLock>());
    for (LazyStorage* each = newest_; each != nullptr && !each->is_indexed; each = each->older) {
      index_.emplace(each->address, each);
      each->is_indexed = true;
    }
    const auto found = index_.find(address);
    return found == index_.end() ? nullptr : found->second;
  }

 private:
  void* unused() const {
    constexpr uint64_t kFirst = uint64_t{1} << 60;
    constexpr uint64_t kSpan = uint64_t{1} << 62;
    return reinterpret_cast<void*>(kFirst + used_ % kSpan);  // NOLINT(*-no-int-to-ptr)
  }

  LazyStorage* newest_ = nullptr;
  uint64_t used_ = 0;
  std::unordered_map<const void*, LazyStorage*> index_;
};

void release(void* context) {
  const auto storage = c10::intrusive_ptr<LazyStorage>::reclaim(static_cast<LazyStorage*>(context));
  Referenced::get().remove(*storage);
  storage->referenced.store(false, std::memory_order_release);
}

void end_loan(void* /*context*/) {}

int64_t size_of(const c10::Storage& buffer, size_t bytes) {
  return buffer ? static_cast<int64_t>(bytes) : 0;
}

}  // namespace

LazyStorage::~LazyStorage() {
  if (const uint64_t stamp = stamp_; stamp != 0) runtime::run::FrozenWeights::forget(stamp);
  exchange_buffer({});
}

c10::Storage LazyStorage::exchange_buffer(c10::Storage buffer) {
  const int64_t change = size_of(buffer, bytes) - size_of(buffer_, bytes);
  if (change != 0) {
    MemoryUse& use = memory_use(device);
    const int64_t now = use.current += change;
    if (now > use.peak) use.peak = now;
  }
  note_change();
  was_shared_.store(false, std::memory_order_release);
  return std::exchange(buffer_, std::move(buffer));
}

void check_device_index(int64_t index) {
  TORCH_CHECK(index >= 0 && index < kMaxDevices, "invalid ort device index ", index,
              ": it must be from 0 to ", kMaxDevices - 1);
}

uint64_t new_stamp() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

uint64_t LazyStorage::stamp() {
  if (is_shared()) return stamp_ = 0;
  if (stamp_ == 0) stamp_ = new_stamp();
  return stamp_;
}

LazyStorage& lazy_storage(const c10::Storage& storage) {
  auto* lazy = storage.data_ptr().cast_context<LazyStorage>(release);
  if (lazy == nullptr) lazy = storage.data_ptr().cast_context<LazyStorage>(end_loan);
  if (lazy != nullptr) return *lazy;
  lazy = storage_at(storage.data());
  TORCH_CHECK(lazy != nullptr && lazy->bytes == storage.nbytes(),
              "this ort tensor was made from a raw pointer, but ort pointers lead to no memory; "
              "torch_ort.to_native() gives a tensor whose pointer does");
  return *lazy;
}

const void* next_address() { return Referenced::get().next(); }

LazyStorage* storage_at(const void* address) { return Referenced::get().find(address); }

void allow_clones(const c10::Storage& storage) {
  if (storage.data_ptr().get_deleter() != release) return;
  void* address = storage.mutable_data();
  const auto release_at = [](void* found) { release(storage_at(found)); };
  storage.set_data_ptr({address, address, release_at, storage.device()}).release_context();
}

c10::DataPtr new_data_ptr(c10::DeviceIndex device, size_t bytes) {
  check_device_index(device);
  LazyStorage* storage = c10::make_intrusive<LazyStorage>(device, bytes).release();
  return {Referenced::get().add(*storage), storage, release, c10::Device(kOrt, device)};
}

c10::DataPtr borrowed_data_ptr(LazyStorage& storage) {
  return {&storage, &storage, end_loan, c10::Device(kOrt, storage.device)};
}

size_t extent_in_bytes(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return 0;
  if (tensor.is_contiguous()) return (tensor.storage_offset() + tensor.numel()) * tensor.itemsize();
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                          tensor.storage_offset());
}

MemoryUse& memory_use(c10::DeviceIndex device) {
  static std::array<MemoryUse, kMaxDevices> uses;
  check_device_index(device);
  return uses.at(device);
}

}  // namespace torch_ort::backend
