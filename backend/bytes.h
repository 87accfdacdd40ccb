#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>

#include <algorithm>
#include <string_view>

namespace torch_ort::backend {

// Bytes cross into Python as a uint8 tensor, since a string there would have to be UTF-8.
inline at::Tensor tensor_of_bytes(std::string_view bytes) {
  at::Tensor tensor = at::detail::empty_cpu({std::ssize(bytes)}, at::kByte);
  std::copy(bytes.begin(), bytes.end(), static_cast<char*>(tensor.mutable_data_ptr()));
  return tensor;
}

inline std::string_view bytes_in(const at::Tensor& dense) {
  return {static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()};
}

}  // namespace torch_ort::backend
