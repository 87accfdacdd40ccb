// Tells scaled_dot_product_attention which of PyTorch's attention ops to call on the device.

#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <torch/library.h>

#include "aten_ops/layer_shapes.h"
#include "backend/device/allocator.h"
#include "backend/device/device.h"
#include "backend/on_claim.h"

namespace torch_ort::backend {
namespace {

// PyTorch's composite of matmul and softmax takes the calls that the Attention op does not cover.
int64_t choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const std::optional<at::Tensor>& mask, double dropout, bool is_causal,
                         std::optional<double> /*scale*/, bool enable_gqa) {
  for (const at::Tensor& x : {query, key, value, mask.value_or(query)}) {
    if (x.is_nested() || (x.defined() && x.unsafeGetTensorImpl()->has_symbolic_sizes_strides())) {
      return static_cast<int64_t>(at::SDPBackend::math);
    }
  }
  // A bool mask becomes an additive one before the op is called.
  const bool is_bool = mask && mask->scalar_type() == at::kBool;
  const auto additive =
      is_bool ? new_tensor(mask->sizes(), {}, query.scalar_type(), query.device()) : mask;
  if (!aten_ops::plain_attention(query, key, value, additive) ||
      (!enable_gqa && query.size(1) != key.size(1)) || (mask && is_causal)) {
    return static_cast<int64_t>(at::SDPBackend::math);
  }
  const at::Context& aten = at::globalContext();
  if (dropout == 0 && aten.userEnabledFlashSDP())
    return static_cast<int64_t>(at::SDPBackend::flash_attention);
  // Under vmap, PyTorch would not ask for the logsumexp that the gradient needs.
  const c10::DispatchKeySet keys =
      query.key_set() | key.key_set() | value.key_set() | mask.value_or(query).key_set();
  const bool is_transformed = keys.has(c10::DispatchKey::FuncTorchBatched) ||
                              keys.has(c10::DispatchKey::FuncTorchGradWrapper);
  // Without a fused kernel, it is quicker to keep the weights than to draw them again.
  const bool drops = dropout > 0 && dropout < 1 && !is_transformed && aten_ops::not_double(query) &&
                     tape_of(query).engine().traits().fuses_dropout &&
                     aten.userEnabledMemEfficientSDP();
  return static_cast<int64_t>(drops ? at::SDPBackend::efficient_attention : at::SDPBackend::math);
}

IMPL_ON_CLAIM(aten, PrivateUse1, m) {
  m.impl("_fused_sdp_choice", choose_attention);
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(choose_attention);
}

}  // namespace
}  // namespace torch_ort::backend
