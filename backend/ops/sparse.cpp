#include "backend/ops/sparse.h"

#include <ATen/native/SparseTensorUtils.h>
#include <torch/library.h>

#include <array>

#include "backend/on_claim.h"
#include "backend/ops/dispatch.h"

namespace torch_ort::backend {
namespace {

using at::sparse::get_sparse_impl;

// PyTorch's kernels for these only rearrange a tensor's parts, with ops that any device has.
constexpr auto kStructuralOps =
    std::to_array<std::string_view>({"aten::_coalesced_",
                                     "aten::_dimI",
                                     "aten::_dimV",
                                     "aten::_indices",
                                     "aten::_nnz",
                                     "aten::_sparse_coo_tensor_with_dims",
                                     "aten::_sparse_coo_tensor_with_dims_and_tensors",
                                     "aten::_values",
                                     "aten::clone",
                                     "aten::copy_",
                                     "aten::copy_sparse_to_sparse_",
                                     "aten::dense_dim",
                                     "aten::empty",
                                     "aten::empty_like",
                                     "aten::indices",
                                     "aten::is_coalesced",
                                     "aten::resize_as_sparse_",
                                     "aten::sparse_dim",
                                     "aten::sparse_resize_",
                                     "aten::sparse_resize_and_clear_",
                                     "aten::values",
                                     "aten::zero_",
                                     "aten::zeros"});

void rearrange(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  const c10::DeviceGuard guard(survey_devices(arguments).first);
  op.callBoxedForDispatchKey(c10::DispatchKey::SparseCPU, *stack);
}

IMPL_ON_CLAIM(_, SparsePrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&fall_back>());
}

}  // namespace

at::Tensor with_parts(const at::Tensor& sparse, const Conversion& convert) {
  const at::Tensor values = convert(get_sparse_impl(sparse)->values());
  const c10::DeviceGuard guard(values.device());
  const at::Tensor result = at::detail::make_tensor<at::SparseTensorImpl>(
      c10::DispatchKeySet(values.options().layout(at::kSparse).computeDispatchKey()),
      values.dtype());
  set_parts(result, sparse, [&](const at::Tensor& part) {
    return part.is_same(get_sparse_impl(sparse)->values()) ? values : convert(part);
  });
  return result;
}

void set_parts(const at::Tensor& to, const at::Tensor& from, const Conversion& convert) {
  const at::SparseTensorImpl& source = *get_sparse_impl(from);
  at::SparseTensorImpl& target = *get_sparse_impl(to);
  target.raw_resize_(source.sparse_dim(), source.dense_dim(), from.sizes());
  target.set_indices_and_values_unsafe(convert(source.indices()), convert(source.values()));
  target.set_coalesced(source.coalesced());
}

// Where PyTorch has a sparse kernel, the op's kernel for all devices takes only dense tensors.
void register_sparse_kernels() {
  static auto* library = new torch::Library(torch::Library::IMPL, "aten",
                                            c10::DispatchKey::SparsePrivateUse1, __FILE__, 0);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || name.getNamespace() != "aten") continue;
    if (!op->hasKernelForDispatchKey(c10::DispatchKey::SparseCPU)) continue;
    library->impl(c10::toString(name).c_str(),
                  std::ranges::count(kStructuralOps, name.name) != 0
                      ? torch::CppFunction::makeFromBoxedFunction<&rearrange>()
                      : torch::CppFunction::makeFromBoxedFunction<&fall_back>());
  }
}

}  // namespace torch_ort::backend
