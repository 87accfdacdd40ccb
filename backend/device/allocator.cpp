#include "backend/device/allocator.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <unistd.h>

#include "backend/device/device.h"
#include "backend/lazy/capture.h"
#include "backend/torch_ort.h"

namespace torch_ort {
namespace backend {
namespace {

void copy_start(LazyStorage& to, LazyStorage& from, size_t bytes) {
  Tape& tape = tape_of(from.device);
  TORCH_CHECK(
      to.device == from.device,
      "a copy-on-write storage can be given its own contents only while its device is current");
  if (bytes == 0) return;
  const Capture* capture = Capture::of_this_thread();
  if (capture != nullptr && capture->find_place(from)) Capture::refuse("a storage was resized");
  if (tape.is_blank(from)) return;
  const NativeWork work({kOrt, from.device});
  const auto count = static_cast<int64_t>(bytes);
  runtime::bytes_of(tape.materialize(to, Access::Write), count)
      .copy_(runtime::bytes_of(tape.materialize(from, Access::Read), count));
}

class Allocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override { return new_data_ptr(current_device(), bytes); }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    copy_start(*storage_at(to), *storage_at(from), bytes);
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

}  // namespace

void register_allocator() { c10::SetAllocator(kOrt, &allocator()); }

c10::Storage new_storage(c10::DeviceIndex device, size_t bytes) {
  return storage_of(new_data_ptr(device, bytes), bytes);
}

c10::Storage storage_of(c10::DataPtr data, size_t bytes) {
  return {c10::Storage::use_byte_size_t(), bytes, std::move(data), &allocator(),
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

at::Tensor adopt(at::Tensor tensor, c10::DeviceIndex device) {
  TORCH_CHECK_NOT_IMPLEMENTED(tensor.layout() == at::kStrided && !tensor.is_quantized(),
                              "the ort device has no quantized or oneDNN tensors");
  if (tensor.use_count() > 1 || tensor.storage().use_count() > 1 || !tensor.storage().resizable() ||
      tape_of(device).engine().misalignment(tensor.storage().data()) != 0) {
    const NativeWork work({kOrt, device});
    tensor = tensor.clone();
  }
  tape_of(device).note_held(tensor.storage().nbytes());
  return runtime::tensor_on(adopt_buffer(device, tensor.storage()), tensor);
}

void resize_storage(const c10::Storage& storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  LazyStorage& old = lazy_storage(storage);
  TORCH_CHECK(!old.is_shared(),
              "memory that is shared with a cpu or cuda tensor cannot be resized");
  const c10::Storage resized = new_storage(old.device, bytes);
  copy_start(lazy_storage(resized), old, std::min(bytes, old.bytes));
  storage.set_data_ptr_noswap(resized.set_data_ptr({}));
  storage.set_nbytes(bytes);
}

}  // namespace backend

at::Tensor to_native(const at::Tensor& tensor) {
  TORCH_CHECK_VALUE(tensor.is_privateuseone(), "expected an ort tensor, but got one on ",
                    tensor.device());
  at::Tensor native = backend::materialize(tensor, backend::Access::Write, "memory was shared");
  backend::lazy_storage(tensor).share();
  return native;
}

at::Tensor from_native(const at::Tensor& tensor, int64_t index) {
  const backend::Engine& engine = backend::tape_of(index).engine();
  const c10::Device memory = engine.memory;
  TORCH_CHECK_VALUE(
      tensor.device() == memory && tensor.layout() == at::kStrided && !tensor.is_quantized(),
      "ort:", index, " can share the memory of dense ", memory, " tensors, but this is a ",
      tensor.toString(), " on ", tensor.device());
  TORCH_CHECK_VALUE(engine.misalignment(tensor.storage().data()) == 0, "memory must be aligned to ",
                    engine.traits().input_alignment, " bytes to be shared with the executor '",
                    engine.name, "'");
  const c10::Storage storage =
      backend::adopt_buffer(static_cast<c10::DeviceIndex>(index), tensor.storage());
  backend::lazy_storage(storage).share(/*is_borrowed=*/!tensor.storage().resizable());
  return runtime::tensor_on(storage, tensor);
}

}  // namespace torch_ort
