#pragma once

// Calling PyTorch's cpu and cuda kernels on memory that torch_ort manages.

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace torch_ort::runtime {

// A graph can run inside any user code. This keeps that code's autocast, autograd and dispatch
// modes away from the calls that are made on its behalf.
class PlainDispatch {
 public:
  PlainDispatch()
      : guard_(c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
               c10::autocast_dispatch_keyset | c10::autograd_dispatch_keyset_with_ADInplaceOrView) {
  }

 private:
  c10::impl::ForceDispatchKeyGuard guard_;
};

inline at::Tensor tensor_on(c10::Storage storage, caffe2::TypeMeta dtype, at::IntArrayRef sizes,
                            at::IntArrayRef strides, int64_t offset = 0) {
  const c10::DispatchKeySet keys(c10::computeDispatchKey({}, c10::kStrided, storage.device()));
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, dtype);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

// The same view as `like`, of another storage.
inline at::Tensor tensor_on(c10::Storage storage, const at::Tensor& like) {
  at::Tensor tensor = tensor_on(std::move(storage), like.dtype(), like.sizes(), like.strides(),
                                like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// A storage that does not own its memory.
inline c10::Storage borrow(void* address, int64_t bytes, c10::Device device) {
  return {c10::Storage::use_byte_size_t(), c10::SymInt(bytes), c10::DataPtr(address, device)};
}

// The strides of axes of size 1 do not count.
inline bool has_strides(const at::Tensor& tensor, at::IntArrayRef strides) {
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
    if (tensor.size(axis) > 1 && tensor.stride(axis) != strides[axis]) return false;
  }
  return true;
}

// The first `count` bytes of a storage.
inline at::Tensor bytes_of(c10::Storage storage, int64_t count) {
  return tensor_on(std::move(storage), caffe2::TypeMeta::Make<uint8_t>(), count, 1);
}

}  // namespace torch_ort::runtime
