#pragma once

// New storages and tensors on the device.

#include "backend/lazy/storage.h"

namespace torch_ort::backend {

void register_allocator();

c10::Storage new_storage(c10::DeviceIndex device, size_t bytes);
// `data` is from new_data_ptr().
c10::Storage storage_of(c10::DataPtr data, size_t bytes);
// A storage whose contents are `buffer`, which nothing else may write.
c10::Storage adopt_buffer(c10::DeviceIndex device, c10::Storage buffer);

// Empty strides mean contiguous.
at::Tensor new_tensor(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype,
                      at::Device device);

// An "ort" tensor that takes over a cpu or cuda one. It copies only memory that is shared.
at::Tensor adopt(at::Tensor tensor, c10::DeviceIndex device);

// Keeps as much of the contents as fits.
void resize_storage(const c10::Storage& storage, size_t bytes);

}  // namespace torch_ort::backend
