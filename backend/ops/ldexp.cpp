// PyTorch's ldexp() serves all devices, but for whole exponents it calls a kernel that only the CPU
// and CUDA have.

#include <ATen/TensorOperators.h>
#include <ATen/ops/ldexp_native.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/pow.h>
#include <torch/library.h>

#include "backend/on_claim.h"

namespace torch_ort::backend {
namespace {

using at::Tensor;

bool has_whole_exponent(const Tensor& x, const Tensor& exponent) {
  return x.is_floating_point() && at::isIntegralType(exponent.scalar_type(), /*includeBool=*/false);
}

// The power alone may be out of range where the product is not. float64 spans 2,098 powers of 2, so
// it takes three factors.
Tensor ldexp(const Tensor& x, const Tensor& exponent) {
  if (!has_whole_exponent(x, exponent)) return at::native::ldexp(x, exponent);
  const Tensor whole = exponent.to(at::kDouble).clamp(-2100, 2100);
  const Tensor third = (whole / 3).trunc();
  const Tensor factor = at::pow(2.0, third);
  const Tensor product = x.to(at::kDouble) * factor * factor * at::pow(2.0, whole - 2 * third);
  return product.to(x.scalar_type());
}

Tensor& ldexp_out(const Tensor& x, const Tensor& exponent, Tensor& out) {
  if (!has_whole_exponent(x, exponent)) return at::native::ldexp_out(x, exponent, out);
  return at::mul_out(out, ldexp(x, exponent),
                     at::ones({}, x.options()));  // for its checks of `out`
}

Tensor& ldexp_in_place(Tensor& x, const Tensor& exponent) {
  return has_whole_exponent(x, exponent) ? x.copy_(ldexp(x, exponent))
                                         : at::native::ldexp_(x, exponent);
}

IMPL_ON_CLAIM(aten, PrivateUse1, m) {
  m.impl("ldexp.Tensor", ldexp);
  m.impl("ldexp.out", ldexp_out);
  m.impl("ldexp_", ldexp_in_place);
}

}  // namespace
}  // namespace torch_ort::backend
