// linear() as one op where no gradient is wanted. PyTorch would make three views around a product,
// and each takes about as long as recording an op.

#include <ATen/core/grad_mode.h>
#include <ATen/ops/linear_native.h>
#include <torch/library.h>

#include "aten_ops/product_shapes.h"
#include "backend/on_claim.h"

namespace torch_ort::backend {
namespace {

using at::Tensor;

Tensor in_pieces(const Tensor& input, const Tensor& weight, const std::optional<Tensor>& bias) {
  return at::native::linear(input, weight, bias);
}

Tensor linear(c10::DispatchKeySet keys, const Tensor& input, const Tensor& weight,
              const std::optional<Tensor>& bias) {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow("torch_ort::linear", "")
                             .typed<decltype(in_pieces)>();
  const auto is_plain = [&](const Tensor& x) {
    return x.device() == input.device() && !(x.requires_grad() && at::GradMode::is_enabled()) &&
           !x._fw_grad(0).defined();
  };
  // A dispatch mode, a subclass or a transform is shown the ops that it knows.
  const c10::DispatchKeySet rest = keys & c10::after_ADInplaceOrView_keyset;
  const bool is_whole = rest.highestPriorityTypeId() == c10::DispatchKey::PrivateUse1 &&
                        is_plain(input) && is_plain(weight) &&
                        (!bias || !bias->defined() || is_plain(*bias)) &&
                        aten_ops::is_plain_linear(input, weight, bias);
  return is_whole ? op.redispatch(rest, input, weight, bias) : in_pieces(input, weight, bias);
}

IMPL_ON_CLAIM(aten, AutogradPrivateUse1, m) { m.impl("linear", linear); }
IMPL_ON_CLAIM(aten, PrivateUse1, m) { m.impl("linear", linear); }  // for inference mode
// What TORCH_ORT_CHECK compares the op with.
TORCH_LIBRARY_IMPL(torch_ort, CompositeExplicitAutograd, m) { m.impl("linear", in_pieces); }

}  // namespace
}  // namespace torch_ort::backend
