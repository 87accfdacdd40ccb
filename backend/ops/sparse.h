#pragma once

// Sparse tensors in the COO layout. Their indices and values are dense "ort" tensors, and what is
// computed from them falls back.

#include <ATen/core/Tensor.h>

#include <functional>

namespace torch_ort::backend {

using Conversion = std::function<at::Tensor(const at::Tensor&)>;

// A sparse tensor like `sparse`, on the device of the converted indices and values.
at::Tensor with_parts(const at::Tensor& sparse, const Conversion& convert);
// Gives `to` the sizes of `from`, and its converted indices and values.
void set_parts(const at::Tensor& to, const at::Tensor& from, const Conversion& convert);

void register_sparse_kernels();

}  // namespace torch_ort::backend
