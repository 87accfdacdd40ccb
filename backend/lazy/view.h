#pragma once

#include "runtime/aten/memory.h"

namespace torch_ort::backend {

// A tensor without its storage.
struct View {
  explicit View(const at::Tensor& x)
      : dtype(x.dtype()), sizes(x.sizes()), strides(x.strides()), offset(x.storage_offset()) {}

  int64_t offset_in_bytes() const { return offset * static_cast<int64_t>(dtype.itemsize()); }
  // The offset of this view once it is moved by `shift` bytes.
  int64_t offset_after(int64_t shift) const {
    return offset + shift / static_cast<int64_t>(dtype.itemsize());
  }
  at::Tensor on(c10::Storage storage, int64_t shift = 0) const {
    return runtime::tensor_on(std::move(storage), dtype, sizes, strides, offset_after(shift));
  }
  bool operator==(const View&) const = default;

  caffe2::TypeMeta dtype;
  at::DimVector sizes;
  at::DimVector strides;
  int64_t offset;
};

}  // namespace torch_ort::backend
