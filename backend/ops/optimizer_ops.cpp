// The fused optimizers and GradScaler's ops, written in ops that have rules. As with the _foreach_
// ops, the planner fuses each tensor's ops into one body, and runs many tensors in one step.

#include <ATen/TensorOperators.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/pow.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>
#include <torch/library.h>

#include <limits>

#include "backend/on_claim.h"

namespace torch_ort::backend {
namespace {

using at::Tensor;
using at::TensorList;
using OptionalTensor = std::optional<Tensor>;

// The update of a half-precision tensor is computed in float32.
Tensor wide(const Tensor& x) {
  return at::isReducedFloatingType(x.scalar_type()) ? x.to(at::kFloat) : x;
}

double number(double rate) { return rate; }
Tensor number(const Tensor& rate) { return rate.reshape({}); }

void check_lengths(TensorList parameters, std::initializer_list<TensorList> lists) {
  for (const TensorList list : lists) {
    TORCH_CHECK(list.size() == parameters.size(),
                "Tensor lists must have the same number of tensors, got ", parameters.size(),
                " and ", list.size());
  }
}

// What GradScaler asks of a fused optimizer: to unscale, and to skip the step after an overflow.
class Scaling {
 public:
  Scaling(OptionalTensor scale, OptionalTensor overflowed)
      : scale_(std::move(scale)), overflowed_(std::move(overflowed)) {}

  Tensor gradient(const Tensor& stored, bool maximize) const {
    Tensor gradient = wide(stored);
    if (scale_) {
      gradient = gradient / number(*scale_);
      assign(stored, gradient);
    }
    return maximize ? -gradient : gradient;
  }

  void assign(const Tensor& target, const Tensor& value) const {
    target.copy_(overflowed_ ? at::where(number(*overflowed_) == 1, target, value) : value);
  }

 private:
  OptionalTensor scale_;
  OptionalTensor overflowed_;
};

template <bool kDecoupledDecay, class Rate>
void adam(TensorList parameters, TensorList gradients, TensorList means, TensorList squares,
          TensorList peaks, TensorList steps, Rate given_rate, double beta1, double beta2,
          double decay, double eps, bool amsgrad, bool maximize, const OptionalTensor& grad_scale,
          const OptionalTensor& found_inf) {
  check_lengths(parameters, {gradients, means, squares, steps, amsgrad ? peaks : parameters});
  const Scaling scaling(grad_scale, found_inf);
  const auto rate = number(given_rate);
  for (size_t i = 0; i < parameters.size(); ++i) {
    Tensor parameter = wide(parameters[i]);
    Tensor gradient = scaling.gradient(gradients[i], maximize);
    if (decay != 0 && kDecoupledDecay) parameter = parameter * (1 - rate * decay);
    if (decay != 0 && !kDecoupledDecay) gradient = gradient.add(parameter, decay);
    const Tensor mean = wide(means[i]).lerp(gradient, 1 - beta1);
    Tensor square = (wide(squares[i]) * beta2).addcmul(gradient, gradient, 1 - beta2);
    scaling.assign(means[i], mean);
    scaling.assign(squares[i], square);
    if (amsgrad) {
      square = at::maximum(wide(peaks[i]), square);
      scaling.assign(peaks[i], square);
    }
    // In float64, since 1 - 0.999 has few digits left in float32.
    const auto correction = [&](double beta) {
      return (1 - at::pow(beta, number(steps[i]).to(at::kDouble))).to(mean.scalar_type());
    };
    const Tensor denominator = (square / correction(beta2)).sqrt() + eps;
    scaling.assign(parameters[i], parameter - mean * (rate / correction(beta1)) / denominator);
  }
}

template <class Rate>
void sgd(TensorList parameters, TensorList gradients, TensorList velocities, double decay,
         double momentum, Rate rate, double dampening, bool nesterov, bool maximize,
         bool is_first_step, const OptionalTensor& grad_scale, const OptionalTensor& found_inf) {
  check_lengths(parameters, {gradients, momentum != 0 ? velocities : parameters});
  const Scaling scaling(grad_scale, found_inf);
  for (size_t i = 0; i < parameters.size(); ++i) {
    const Tensor parameter = wide(parameters[i]);
    Tensor gradient = scaling.gradient(gradients[i], maximize);
    if (decay != 0) gradient = gradient.add(parameter, decay);
    if (momentum != 0) {
      const Tensor velocity =
          is_first_step ? gradient : (wide(velocities[i]) * momentum).add(gradient, 1 - dampening);
      gradient = nesterov ? gradient.add(velocity, momentum) : velocity;
      scaling.assign(velocities[i], velocity);
    }
    scaling.assign(parameters[i], parameter - gradient * number(rate));
  }
}

void check_finite_and_unscale(TensorList gradients, Tensor& found_inf,
                              const Tensor& inverse_scale) {
  std::vector<Tensor> flags{number(found_inf) != 0};
  for (const Tensor& gradient : gradients) {
    flags.push_back(gradient.abs().lt(std::numeric_limits<double>::infinity()).logical_not().any());
    gradient.mul_(number(inverse_scale));
  }
  found_inf.copy_(at::stack(flags).any());
}

Tensor& update_scale(Tensor& scale, Tensor& successes, const Tensor& found_inf, double growth,
                     double backoff, int64_t interval) {
  const Tensor overflowed = number(found_inf) != 0;
  const Tensor is_due = successes + 1 == interval;
  const Tensor grown = scale * growth;
  const Tensor may_grow = is_due.logical_and(grown < std::numeric_limits<double>::infinity());
  scale.copy_(at::where(overflowed, scale * backoff, at::where(may_grow, grown, scale)));
  successes.copy_(at::where(overflowed.logical_or(is_due), 0, successes + 1));
  return scale;
}

IMPL_ON_CLAIM(aten, PrivateUse1, m) {
  m.impl("_fused_adam_", adam<false, double>);
  m.impl("_fused_adam_.tensor_lr", adam<false, const Tensor&>);
  m.impl("_fused_adamw_", adam<true, double>);
  m.impl("_fused_adamw_.tensor_lr", adam<true, const Tensor&>);
  m.impl("_fused_sgd_", sgd<double>);
  m.impl("_fused_sgd_.tensor_lr", sgd<const Tensor&>);
  m.impl("_amp_foreach_non_finite_check_and_unscale_", check_finite_and_unscale);
  m.impl("_amp_update_scale_", update_scale);
}

}  // namespace
}  // namespace torch_ort::backend
