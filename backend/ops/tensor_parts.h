#pragma once

// Sparse tensors of every layout, and strided nested tensors. Their parts are dense "ort" tensors:
// indices and values, or one buffer. Views and copies act on the parts, and other ops fall back.

#include <ATen/core/Tensor.h>

#include <functional>

namespace torch_ort::backend {

using Conversion = std::function<at::Tensor(const at::Tensor&)>;

bool has_parts(const at::Tensor& tensor);

// A tensor like `whole`, made of its converted parts and on their device.
at::Tensor with_parts(const at::Tensor& whole, const Conversion& convert);
// Gives the sparse tensor `to` the sizes of `from`, and its converted indices and values.
void set_parts(const at::Tensor& to, const at::Tensor& from, const Conversion& convert);

void register_kernels_for_parts();

}  // namespace torch_ort::backend
