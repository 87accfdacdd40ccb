// The ops that make tensors or change their metadata.

#include <ATen/EmptyTensor.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/_lazy_clone_native.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/util/strides.h>
#include <torch/library.h>

#include "backend/device/allocator.h"
#include "backend/device/device.h"
#include "backend/lazy/capture.h"
#include "backend/on_claim.h"

namespace torch_ort::backend {

namespace {

void grow_to_fit(const at::Tensor& self, at::IntArrayRef sizes, at::IntArrayRef strides,
                 int64_t offset) {
  const size_t bytes = at::detail::computeStorageNbytes(sizes, strides, self.itemsize(), offset);
  if (bytes > self.storage().nbytes()) resize_storage(self.storage(), bytes);
}

bool fills_new_memory() {
  const at::Context& context = at::globalContext();
  return context.deterministicAlgorithms() && context.deterministicFillUninitializedMemory();
}

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                         std::optional<at::Device> device, std::optional<bool> pin_memory) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  TORCH_CHECK(sizes.size() == strides.size(), "dimensionality of sizes (", sizes.size(),
              ") must match dimensionality of strides (", strides.size(), ")");
  at::Tensor tensor =
      new_tensor(sizes, strides, c10::dtype_or_default(dtype), device.value_or(at::Device(kOrt)));
  if (fills_new_memory()) at::native::fill_empty_deterministic_(tensor);
  return tensor;
}

at::Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> layout, std::optional<at::Device> device,
                 std::optional<bool> pin_memory, std::optional<at::MemoryFormat> format) {
  at::Tensor tensor =
      empty_strided(sizes, c10::contiguous_strides(sizes), dtype, layout, device, pin_memory);
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return tensor;
}

// Autograd asks for zeros without memory. Zeros that only a graph reads have none.
at::Tensor zeros(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> layout, std::optional<at::Device> device,
                 std::optional<bool> pin_memory) {
  return empty(sizes, dtype, layout, device, pin_memory, {}).zero_();
}

const at::Tensor& resize(const at::Tensor& self, at::IntArrayRef sizes,
                         std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(format != at::MemoryFormat::Preserve, "Unsupported memory format", *format);
  const auto old_bytes = static_cast<int64_t>(self.storage().nbytes());
  if (self.sizes() != sizes) {
    at::detail::check_size_nonnegative(sizes);
    grow_to_fit(self, sizes, c10::contiguous_strides(sizes), self.storage_offset());
    self.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  }
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  if (fills_new_memory()) at::native::fill_resize_deterministic_(self, old_bytes);
  return self;
}

at::Tensor& set_storage(at::Tensor& self, at::Storage storage, int64_t offset,
                        at::IntArrayRef sizes, at::IntArrayRef strides) {
  at::native::checkSetStorage(self, std::move(storage), offset, sizes, strides,
                              /*check_offset_in_bounds=*/false);
  const at::DimVector chosen =
      strides.empty() ? c10::contiguous_strides(sizes) : at::DimVector(strides);
  grow_to_fit(self, sizes, chosen, offset);
  self.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, chosen, offset);
  return self;
}

at::Tensor& set_empty(at::Tensor& self) {
  return set_storage(self, new_storage(self.device().index(), 0), 0, {0}, {});
}

at::Tensor lazy_clone(const at::Tensor& self) {
  // Writes to shared memory may go unseen, and a recording would take the clone for a view.
  if (lazy_storage(self).is_shared() || Capture::of_this_thread() != nullptr) return self.clone();
  allow_clones(self.storage());
  return at::native::_lazy_clone(self);
}

// Without this, Module.to() replaces each parameter, and tied weights come apart. It is also all
// that the device sees of `self.data = from`.
bool can_shallow_copy(const at::Tensor& self, const at::Tensor& from) {
  if (self.is_privateuseone() && from.is_privateuseone()) begin_replacing_buffer();
  const auto is_dense = [](const at::Tensor& tensor) {
    return (tensor.is_cpu() || tensor.is_cuda() || tensor.is_privateuseone()) &&
           tensor.layout() == at::kStrided && !tensor.is_quantized() && !tensor.is_nested();
  };
  return is_dense(self) && is_dense(from);
}

IMPL_ON_CLAIM(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("_efficientzerotensor", zeros);
  m.impl("resize_", resize);
  m.impl("_lazy_clone", lazy_clone);
  m.impl("set_", set_empty);
  m.impl("set_.source_Storage_storage_offset", set_storage);
  m.impl("set_.source_Storage", at::native::set_);
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("is_set_to", at::native::is_set_to);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", static_cast<at::Tensor (*)(const at::Tensor&, at::IntArrayRef)>(at::native::view));
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
  m.impl("_has_compatible_shallow_copy_type", can_shallow_copy);
  m.impl("record_stream", [](at::Tensor& /*self*/, at::Stream /*stream*/) {});
}

// The op is a composite, so its own autograd entry must be told to pass the call down.
IMPL_ON_CLAIM(aten, AutogradPrivateUse1, m) {
  m.impl("_has_compatible_shallow_copy_type", torch::CppFunction::makeFallthrough());
}

}  // namespace
}  // namespace torch_ort::backend
