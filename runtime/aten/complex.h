#pragma once

// Complex tensors as real ones with a last axis of 2, on the same memory. Unlike view_as_real() and
// view_as_complex(), these ignore the conjugate bit, and do not go through the dispatcher.

#include "runtime/aten/memory.h"

namespace torch_ort::runtime {

inline at::Tensor parts_of(const at::Tensor& z) {
  at::DimVector sizes(z.sizes());
  at::DimVector strides(z.strides());
  for (int64_t& stride : strides) stride *= 2;
  sizes.push_back(2);
  strides.push_back(1);
  const auto dtype = c10::scalarTypeToTypeMeta(c10::toRealValueType(z.scalar_type()));
  at::Tensor parts = tensor_on(z.storage(), dtype, sizes, strides, 2 * z.storage_offset());
  parts._set_neg(z.is_neg());
  return parts;
}

// Whether each pair of parts lies in memory as a complex number does.
inline bool can_be_complex(const at::Tensor& parts) {
  for (int64_t axis = 0; axis + 1 < parts.dim(); ++axis) {
    if (parts.size(axis) != 1 && parts.stride(axis) % 2 != 0) return false;
  }
  return parts.stride(-1) == 1 && parts.storage_offset() % 2 == 0 &&
         reinterpret_cast<int64_t>(parts.const_data_ptr()) % (2 * parts.element_size()) == 0;
}

inline at::Tensor from_parts(const at::Tensor& parts) {
  at::DimVector strides(parts.strides().slice(0, parts.dim() - 1));
  for (int64_t& stride : strides) stride = (stride + 1) / 2;
  return tensor_on(parts.storage(),
                   c10::scalarTypeToTypeMeta(c10::toComplexType(parts.scalar_type())),
                   parts.sizes().slice(0, parts.dim() - 1), strides, parts.storage_offset() / 2);
}

}  // namespace torch_ort::runtime
