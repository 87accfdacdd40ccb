#include "backend/storage.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <unistd.h>

#include <array>
#include <mutex>
#include <utility>

#include "backend/device.h"
#include "backend/fork_safe_mutex.h"

namespace torch_ort::backend {
namespace {

// Addresses come from a range that no process can map, and repeat only after 4 EiB.
void* reserve_addresses(size_t bytes) {
  constexpr uint64_t kFirst = uint64_t{1} << 60;
  constexpr uint64_t kSpan = uint64_t{1} << 62;
  constexpr uint64_t kGranule = 512;
  static std::atomic<uint64_t> used;
  const uint64_t start =
      used.fetch_add((bytes / kGranule + 1) * kGranule, std::memory_order_relaxed);
  return reinterpret_cast<void*>(kFirst + start % kSpan);  // NOLINT(performance-no-int-to-ptr)
}

// The storages that tensors refer to. Pickling, and PyTorch's older file format, know a storage
// only by its address. That is rare, so this is a list, which is quick to join and slow to search.
class Referenced {
 public:
  static Referenced& get() {
    static auto* instance = new Referenced();  // tensors may outlive any static object
    return *instance;
  }

  void add(LazyStorage& storage) {
    const std::lock_guard lock(fork_safe_mutex<Referenced>());
    storage.older = std::exchange(newest_, &storage);
    if (storage.older != nullptr) storage.older->newer = &storage;
  }

  void remove(const LazyStorage& storage) {
    const std::lock_guard lock(fork_safe_mutex<Referenced>());
    (storage.newer == nullptr ? newest_ : storage.newer->older) = storage.older;
    if (storage.older != nullptr) storage.older->newer = storage.newer;
  }

  LazyStorage* find(const void* address) {
    const std::lock_guard lock(fork_safe_mutex<Referenced>());
    LazyStorage* storage = newest_;
    while (storage != nullptr && storage->address != address) storage = storage->older;
    return storage;
  }

 private:
  LazyStorage* newest_ = nullptr;
};

void release(void* context) {
  const auto storage = c10::intrusive_ptr<LazyStorage>::reclaim(static_cast<LazyStorage*>(context));
  Referenced::get().remove(*storage);
  storage->referenced = false;
}

class Allocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override { return new_data_ptr(current_device(), bytes); }

  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {
    TORCH_CHECK(false, "the ort device has no copy-on-write storages");
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override { empty_caches(); }
  void recordStream(const c10::DataPtr& /*data*/, c10::Stream /*stream*/) override {}
  void resetAccumulatedStats(c10::DeviceIndex /*device*/) override {}

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    const c10::Device memory = tape_of(device).engine().memory;
    if (memory.is_cuda()) return c10::getDeviceAllocator(c10::kCUDA)->getMemoryInfo(memory.index());
    const size_t page = sysconf(_SC_PAGESIZE);
    return {page * sysconf(_SC_AVPHYS_PAGES), page * sysconf(_SC_PHYS_PAGES)};
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    memory_use(device).peak = memory_use(device).current.load();
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    for (auto* bytes : {&stats.allocated_bytes, &stats.reserved_bytes}) {
      bytes->front().current = memory_use(device).current;
      bytes->front().peak = memory_use(device).peak;
    }
    return stats;
  }
};

Allocator& allocator() {
  static Allocator instance;
  return instance;
}

const c10::AllocatorRegisterer<kOrt> kRegistered(&allocator());

int64_t size_of(const c10::Storage& buffer, size_t bytes) {
  return buffer ? static_cast<int64_t>(bytes) : 0;
}

}  // namespace

c10::Storage LazyStorage::exchange_buffer(c10::Storage buffer) {
  const int64_t change = size_of(buffer, bytes) - size_of(buffer_, bytes);
  if (change != 0) {
    MemoryUse& use = memory_use(device);
    const int64_t now = use.current += change;
    if (now > use.peak) use.peak = now;
  }
  note_change();
  was_shared_ = false;
  return std::exchange(buffer_, std::move(buffer));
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
  if (lazy != nullptr) return *lazy;
  lazy = Referenced::get().find(storage.data());
  TORCH_CHECK(lazy != nullptr && lazy->bytes == storage.nbytes(),
              "this ort tensor was made from a raw pointer, but ort pointers lead to no memory; "
              "torch_ort.to_native() gives a tensor whose pointer does");
  return *lazy;
}

c10::DataPtr new_data_ptr(c10::DeviceIndex device, size_t bytes) {
  check_device_index(device);
  LazyStorage* storage = c10::make_intrusive<LazyStorage>(device, bytes).release();
  void* address = reserve_addresses(bytes);
  storage->address = address;
  Referenced::get().add(*storage);
  return {address, storage, release, c10::Device(kOrt, device)};
}

c10::Storage new_storage(c10::DeviceIndex device, size_t bytes) {
  return {c10::Storage::use_byte_size_t(), bytes, new_data_ptr(device, bytes), &allocator(),
          /*resizable=*/true};
}

c10::Storage adopt_buffer(c10::DeviceIndex device, c10::Storage buffer) {
  c10::Storage storage = new_storage(device, buffer.nbytes());
  lazy_storage(storage).exchange_buffer(std::move(buffer));
  return storage;
}

at::Tensor new_tensor(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype,
                      at::Device device) {
  at::detail::check_size_nonnegative(sizes);
  const size_t item = c10::elementSize(dtype);
  const size_t bytes = strides.empty() ? at::detail::computeStorageNbytesContiguous(sizes, item)
                                       : at::detail::computeStorageNbytes(sizes, strides, item);
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(
      new_storage(device.has_index() ? device.index() : current_device(), bytes),
      c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), c10::scalarTypeToTypeMeta(dtype));
  if (strides.empty()) {
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  } else {
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  }
  return tensor;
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
