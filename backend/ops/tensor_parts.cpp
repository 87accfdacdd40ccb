#include "backend/ops/tensor_parts.h"

#include <ATen/NestedTensorImpl.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/native/SparseTensorUtils.h>
#include <torch/library.h>

#include <algorithm>
#include <array>

#include "backend/on_claim.h"
#include "backend/ops/dispatch.h"

namespace torch_ort::backend {
namespace {

using at::sparse::get_sparse_impl;
using c10::DispatchKey;

// PyTorch's kernels for these, and for views, only rearrange a tensor's parts, with ops that any
// device has.
constexpr auto kStructuralOps =
    std::to_array<std::string_view>({"aten::_coalesced_",
                                     "aten::_dimI",
                                     "aten::_dimV",
                                     "aten::_nested_tensor_size",
                                     "aten::_nested_tensor_storage_offsets",
                                     "aten::_nested_tensor_strides",
                                     "aten::_nnz",
                                     "aten::_sparse_coo_tensor_with_dims",
                                     "aten::_sparse_coo_tensor_with_dims_and_tensors",
                                     "aten::_to_copy",
                                     "aten::clone",
                                     "aten::copy_",
                                     "aten::copy_sparse_to_sparse_",
                                     "aten::dense_dim",
                                     "aten::empty",
                                     "aten::empty_like",
                                     "aten::is_coalesced",
                                     "aten::is_pinned",
                                     "aten::is_same_size",
                                     "aten::resize_",
                                     "aten::resize_as_sparse_",
                                     "aten::sparse_dim",
                                     "aten::sparse_resize_",
                                     "aten::sparse_resize_and_clear_",
                                     "aten::to_padded_tensor",
                                     "aten::zero_",
                                     "aten::zeros"});

bool is_structural(const c10::FunctionSchema& schema) {
  const auto is_view = [](const c10::Argument& x) { return x.alias_info() && !is_written(x); };
  return std::ranges::any_of(schema.returns(), is_view) ||
         std::ranges::count(kStructuralOps, schema.name()) != 0;
}

template <DispatchKey kCpuKey>
void rearrange(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  const c10::DeviceGuard guard(survey_devices(arguments).first);
  // PyTorch moves only a contiguous nested tensor, and so could not read a view from the device.
  if (kCpuKey == DispatchKey::NestedTensorCPU && op.schema().name() == "aten::_to_copy") {
    c10::IValue& self = torch::jit::peek(*stack, 0, arguments.size());
    self = self.toTensor().contiguous();
  }
  op.callBoxedForDispatchKey(kCpuKey, *stack);
}

// Where PyTorch has a kernel for a layout, the op's kernel for all devices takes only dense
// tensors.
template <DispatchKey kCpuKey>
void register_like_cpu(DispatchKey key) {
  static auto* library = new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, 0);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || name.getNamespace() != "aten" || !op->hasKernelForDispatchKey(kCpuKey)) continue;
    library->impl(c10::toString(name).c_str(),
                  is_structural(op->schema())
                      ? torch::CppFunction::makeFromBoxedFunction<&rearrange<kCpuKey>>()
                      : torch::CppFunction::makeFromBoxedFunction<&fall_back>());
  }
}

IMPL_ON_CLAIM(_, SparsePrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&fall_back>());
}

IMPL_ON_CLAIM(_, SparseCsrPrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&fall_back>());
}

IMPL_ON_CLAIM(_, NestedTensorPrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&fall_back>());
}

// These make a nested tensor from a dense one, and from sizes that are on the CPU for any device.
IMPL_ON_CLAIM(aten, PrivateUse1, m) {
  for (const char* name : {"_nested_from_padded", "_nested_view_from_buffer"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&rearrange<DispatchKey::CPU>>());
  }
}

at::SparseCsrTensorImpl& compressed_impl(const at::Tensor& tensor) {
  return *static_cast<at::SparseCsrTensorImpl*>(tensor.unsafeGetTensorImpl());
}

at::Tensor empty_sparse(const at::Tensor& values, at::Layout layout) {
  const c10::DeviceGuard guard(values.device());
  const c10::DispatchKeySet keys(values.options().layout(layout).computeDispatchKey());
  if (layout == at::kSparse) {
    return at::detail::make_tensor<at::SparseTensorImpl>(keys, values.dtype());
  }
  return at::detail::make_tensor<at::SparseCsrTensorImpl>(keys, values.device(), layout,
                                                          values.dtype());
}

}  // namespace

bool has_parts(const at::Tensor& tensor) {
  return tensor.is_nested() || tensor.is_sparse() || tensor.key_set().has(DispatchKey::SparseCsr);
}

at::Tensor with_parts(const at::Tensor& whole, const Conversion& convert) {
  if (const auto* nested = at::native::get_nested_tensor_impl_or_null(whole)) {
    return at::detail::make_tensor<at::native::NestedTensorImpl>(
        convert(nested->get_unsafe_storage_as_tensor()), nested->get_nested_sizes(),
        nested->get_nested_strides(), nested->get_storage_offsets());
  }
  const at::Tensor old_values =
      whole.is_sparse() ? get_sparse_impl(whole)->values() : compressed_impl(whole).values();
  const at::Tensor values = convert(old_values);
  const at::Tensor result = empty_sparse(values, whole.layout());
  set_parts(result, whole, [&](const at::Tensor& part) {
    return part.is_same(old_values) ? values : convert(part);
  });
  return result;
}

void set_parts(const at::Tensor& to, const at::Tensor& from, const Conversion& convert) {
  if (!from.is_sparse()) {
    const at::SparseCsrTensorImpl& source = compressed_impl(from);
    compressed_impl(to).set_member_tensors(convert(source.compressed_indices()),
                                           convert(source.plain_indices()),
                                           convert(source.values()), from.sizes());
    return;
  }
  const at::SparseTensorImpl& source = *get_sparse_impl(from);
  at::SparseTensorImpl& target = *get_sparse_impl(to);
  target.raw_resize_(source.sparse_dim(), source.dense_dim(), from.sizes());
  target.set_indices_and_values_unsafe(convert(source.indices()), convert(source.values()));
  target.set_coalesced(source.coalesced());
}

void register_kernels_for_parts() {
  register_like_cpu<DispatchKey::SparseCPU>(DispatchKey::SparsePrivateUse1);
  register_like_cpu<DispatchKey::SparseCsrCPU>(DispatchKey::SparseCsrPrivateUse1);
  register_like_cpu<DispatchKey::NestedTensorCPU>(DispatchKey::NestedTensorPrivateUse1);
}

}  // namespace torch_ort::backend
