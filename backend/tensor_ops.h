#pragma once

#include <ATen/core/Tensor.h>

namespace torch_ort::backend {

// Keeps as much of the contents as fits.
void resize_storage(const c10::Storage& storage, size_t bytes);

}  // namespace torch_ort::backend
