#include "aten_ops/layer_shapes.h"

#include <ATen/OpMathType.h>
#include <ATen/core/Reduction.h>

#include <algorithm>

namespace torch_ort::aten_ops {
namespace {

// The dtype of a normalization's parameters, which may be float32 for a half input. There is none
// if they disagree with each other, or are not of these sizes.
std::optional<at::ScalarType> parameter_dtype(const at::Tensor& x,
                                              std::initializer_list<OptionalTensor> parameters,
                                              at::IntArrayRef sizes) {
  std::optional<at::ScalarType> found;
  for (const OptionalTensor& parameter : parameters) {
    if (!is_given(parameter)) continue;
    const at::ScalarType dtype = parameter->scalar_type();
    if (parameter->sizes() != sizes || found.value_or(dtype) != dtype) return std::nullopt;
    found = dtype;
  }
  const at::ScalarType dtype = found.value_or(x.scalar_type());
  const bool mixed = dtype == at::kFloat && at::isReducedFloatingType(x.scalar_type());
  if (!x.is_floating_point() || (dtype != x.scalar_type() && !mixed)) return std::nullopt;
  return dtype;
}

}  // namespace

Results layer_norm_results(const at::Tensor& x, at::IntArrayRef normalized,
                           const OptionalTensor& weight, const OptionalTensor& bias) {
  const int64_t axis = x.dim() - std::ssize(normalized);
  const auto dtype = parameter_dtype(x, {weight, bias}, normalized);
  if (normalized.empty() || axis < 0 || x.sizes().slice(axis) != normalized || !dtype) return {};
  at::DimVector kept(x.sizes());
  std::fill(kept.begin() + axis, kept.end(), 1);
  return {contiguous_like(x)[0], {kept, {}, *dtype}, {kept, {}, *dtype}};
}

Results layer_norm_gradients(const at::Tensor& grad, const at::Tensor& x,
                             at::IntArrayRef normalized, const at::Tensor& mean,
                             const at::Tensor& rstd, const OptionalTensor& weight,
                             const OptionalTensor& bias) {
  const Results forward = layer_norm_results(x, normalized, weight, bias);
  if (forward.empty() || !matches(grad, forward[0])) return {};
  for (const at::Tensor& saved : {mean, rstd}) {
    const bool computes_alike =
        at::toOpMathType(saved.scalar_type()) == at::toOpMathType(x.scalar_type());
    if (saved.sizes() != forward[1].sizes || !computes_alike) return {};
  }
  const Result parameter{at::DimVector(normalized), {}, forward[1].dtype};
  return {forward[0], parameter, parameter};
}

Results batch_norm_results(const at::Tensor& x, std::initializer_list<OptionalTensor> per_channel,
                           bool training) {
  if (x.dim() < 2 || x.numel() == 0) return {};
  const auto dtype = parameter_dtype(x, per_channel, x.size(1));
  const auto* statistics = per_channel.end() - 2;
  const auto given = std::count_if(statistics, per_channel.end(), is_given);
  if (!dtype || given == 1 || (!training && given == 0)) return {};
  const Result saved{{training ? x.size(1) : 0}, {}, *dtype};
  Results results{same_as(x), saved, saved};
  for (const auto* running = statistics; training && running != statistics + given; ++running) {
    results.push_back({{x.size(1)}, {}, *dtype, true, running->value_or(at::Tensor())});
  }
  return results;
}

Results batch_norm_gradients(const at::Tensor& grad, const at::Tensor& x,
                             const OptionalTensor& weight, const OptionalTensor& mean,
                             const OptionalTensor& spread) {
  const Results forward = batch_norm_results(x, {mean, spread}, /*training=*/false);
  if (forward.empty() || !matches(grad, forward[0])) return {};
  const auto dtype = parameter_dtype(x, {weight}, x.size(1));
  if (!dtype) return {};
  const Result parameter{{x.size(1)}, {}, *dtype};
  return {forward[0], parameter, parameter};
}

Results group_norm_results(const at::Tensor& x, std::initializer_list<OptionalTensor> per_channel,
                           at::IntArrayRef sizes, int64_t groups) {
  if (x.dim() < 2 || sizes[1] * sizes[2] == 0 || x.numel() != c10::multiply_integers(sizes))
    return {};
  const auto dtype = parameter_dtype(x, per_channel, sizes[1]);
  if (!dtype || x.sizes().slice(0, 2) != sizes.slice(0, 2) || groups < 1 || sizes[1] % groups != 0)
    return {};
  const Result saved{{sizes[0], groups}, {}, *dtype};
  return {same_as(x), saved, saved};
}

Results group_norm_gradients(const at::Tensor& grad, const at::Tensor& x, const at::Tensor& mean,
                             const at::Tensor& rstd, const OptionalTensor& weight,
                             at::IntArrayRef sizes, int64_t groups) {
  const Results forward = group_norm_results(x, {weight}, sizes, groups);
  if (forward.empty() || !matches(grad, forward[0])) return {};
  if (!matches(mean, forward[1]) || !matches(rstd, forward[1])) return {};
  const Result parameter{{sizes[1]}, {}, forward[1].dtype};
  return {forward[0], parameter, parameter};
}

Results rrelu_results(const at::Tensor& x, const at::Tensor& noise, bool training) {
  if (!noise.is_contiguous() || noise.is_alias_of(x)) return {};
  Results results = contiguous_like(x);
  if (training) results.push_back({results[0].sizes, {}, x.scalar_type(), true, noise});
  return results;
}

Results weight_norm_results(const at::Tensor& direction, const at::Tensor& length, int64_t axis) {
  if (!floating(direction, length) || direction.numel() == 0 || direction.dim() < 2) return {};
  if (axis != 0 && axis != direction.dim() - 1) return {};
  at::DimVector kept(direction.dim(), 1);
  kept[axis] = direction.size(axis);
  if (length.sizes() != kept || !length.is_contiguous()) return {};
  return {contiguous_like(direction)[0], {kept, {}, at::toOpMathType(length.scalar_type())}};
}

Results weight_norm_gradients(const at::Tensor& grad, const at::Tensor& direction,
                              const at::Tensor& length, const at::Tensor& norm, int64_t axis) {
  const Results forward = weight_norm_results(direction, length, axis);
  if (forward.empty() || !matches(grad, forward[0]) || !matches(norm, forward[1])) return {};
  return {forward[0], contiguous_like(length)[0]};
}

// Positions come before heads in memory, as they do in the projections around attention.
static Result by_position(const at::Tensor& x) {
  const int64_t row = x.size(1) * x.size(3);
  return {at::DimVector(x.sizes()), {x.size(2) * row, x.size(3), row, 1}, x.scalar_type()};
}

bool plain_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const OptionalTensor& mask) {
  for (const at::Tensor& x : {query, key, value}) {
    if (x.dim() != 4 || x.numel() == 0 || x.size(0) != query.size(0)) return false;
  }
  if (!floating(query, key, value) || query.size(3) != key.size(3)) return false;
  if (key.sizes() != value.sizes()) return false;
  if (query.size(1) % key.size(1) != 0) return false;
  if (!is_given(mask)) return true;
  return !mask->requires_grad() && floating(query, *mask) &&
         broadcasts_to(*mask, {query.size(0), query.size(1), query.size(2), key.size(2)});
}

Results attention_results(const at::Tensor& query) {
  const int64_t heads = query.size(1);
  const int64_t positions = query.size(2);
  return {like(query)[0],
          {{query.size(0), heads, positions},
           {positions * heads, 1, heads},
           at::toOpMathType(query.scalar_type())}};
}

Results attention_gradient_results(const at::Tensor& grad, const at::Tensor& query,
                                   const at::Tensor& key, const at::Tensor& value,
                                   const at::Tensor& output, const at::Tensor& logsumexp) {
  const Results forward = attention_results(query);
  if (!matches(grad, forward[0]) || !matches(output, forward[0]) || !matches(logsumexp, forward[1]))
    return {};
  return {by_position(query), by_position(key), by_position(value)};
}

Results dropout_attention_results(const at::Tensor& query, bool keeps_logsumexp) {
  if (!not_double(query)) return {};
  const int64_t padded = keeps_logsumexp ? (query.size(2) + 31) / 32 * 32 : 0;
  const Result word{{}, {}, at::kLong};
  return {by_position(query), {{query.size(0), query.size(1), padded}, {}, at::kFloat}, word, word};
}

Results dropout_attention_gradient_results(const at::Tensor& grad, const at::Tensor& query,
                                           const at::Tensor& key, const at::Tensor& value,
                                           const at::Tensor& output, const at::Tensor& logsumexp) {
  const Results forward = dropout_attention_results(query, /*keeps_logsumexp=*/true);
  if (forward.empty() || !matches(grad, forward[0]) || !matches(output, forward[0]) ||
      !matches(logsumexp, forward[1]))
    return {};
  const Result unwanted{{0}, {}, query.scalar_type(), /*wanted=*/false};
  return {by_position(query), by_position(key), by_position(value), unwanted};
}

bool fits_classes(const at::Tensor& x, const at::Tensor& target, const OptionalTensor& weight) {
  if (x.dim() == 0 || x.numel() == 0 || !floating(x) || target.scalar_type() != at::kLong)
    return false;
  const int64_t axis = x.dim() > 1 ? 1 : 0;
  if (weight && weight->defined() && !matches(*weight, {{x.size(axis)}, {}, x.scalar_type()}))
    return false;
  return target.sizes() == reduction_sizes(x.sizes(), axis, false);
}

Results spatial_nll_results(const at::Tensor& x, const at::Tensor& target, int64_t reduction) {
  if (x.dim() != 4) return {};
  const Result total{{}, {}, x.scalar_type()};
  return {reduction == at::Reduction::None ? Result{at::DimVector(target.sizes()), {}, total.dtype}
                                           : total,
          total};
}

Results loss_result(const at::Tensor& x, const at::Tensor& target, int64_t reduction) {
  const Results losses = elementwise({x, target}, x.scalar_type());
  return reduction == at::Reduction::None ? losses : Results{{{}, {}, x.scalar_type()}};
}

Results margin_loss_result(const at::Tensor& x, const at::Tensor& target,
                           const OptionalTensor& weight, int64_t reduction) {
  if (!floating(x) || x.dim() > 2 || x.numel() == 0 || target.dim() > 1) return {};
  const int64_t rows = x.dim() == 2 ? x.size(0) : 1;
  if (target.scalar_type() != at::kLong || target.numel() != rows) return {};
  if (is_given(weight) &&
      (!floating(x, *weight) || weight->dim() > 1 || weight->numel() != x.numel() / rows))
    return {};
  return sized(reduction == at::Reduction::None ? target.sizes() : at::IntArrayRef(),
               x.scalar_type());
}

}  // namespace torch_ort::aten_ops
