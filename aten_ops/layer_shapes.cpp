// The shape helpers of network layers.

#include <ATen/ExpandUtils.h>

#include <algorithm>

#include "aten_ops/shapes.h"

namespace torch_ort::aten_ops {
namespace {

bool is_given(const OptionalTensor& tensor) { return tensor && tensor->defined(); }

// The dtype of a normalization's parameters, which may be float32 for a half input. There is none
// if they disagree with each other, or are not of these sizes.
std::optional<at::ScalarType> parameter_dtype(const at::Tensor& x,
                                              std::initializer_list<OptionalTensor> parameters,
                                              at::IntArrayRef sizes) {
  std::optional<at::ScalarType> found;
  for (const OptionalTensor& parameter : parameters) {
    if (!parameter || !parameter->defined()) continue;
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
  if (x.numel() == 0) return {};
  at::DimVector kept(x.sizes());
  std::fill(kept.begin() + axis, kept.end(), 1);
  return {contiguous_like(x)[0], {kept, {}, *dtype}, {kept, {}, *dtype}};
}

Results batch_norm_results(const at::Tensor& x, std::initializer_list<OptionalTensor> per_channel,
                           bool training) {
  if (x.dim() < 2 || x.numel() == 0) return {};
  const auto dtype = parameter_dtype(x, per_channel, x.size(1));
  const auto* statistics = per_channel.end() - 2;
  if (!dtype || (!training && !std::all_of(statistics, per_channel.end(), is_given))) return {};
  const Result saved{{training ? x.size(1) : 0}, {}, *dtype};
  const auto format = x.is_contiguous() ? at::MemoryFormat::Contiguous : x.suggest_memory_format();
  return {in_format(at::DimVector(x.sizes()), format, x.scalar_type()), saved, saved};
}

Results convolution_result(const at::Tensor& x, const at::Tensor& weight,
                           const OptionalTensor& bias, at::IntArrayRef stride,
                           at::IntArrayRef padding, at::IntArrayRef dilation, int64_t groups) {
  if (x.dim() < 3 || x.dim() > 5 || weight.dim() != x.dim() || !floating(x, weight)) return {};
  if (x.numel() == 0 || weight.numel() == 0 || groups < 1) return {};
  if (weight.size(0) % groups != 0 || weight.size(1) * groups != x.size(1)) return {};
  if (bias && bias->defined()) {
    if (!floating(x, *bias) || bias->sizes() != at::IntArrayRef(weight.size(0))) return {};
  }
  const int64_t axes = x.dim() - 2;
  for (const at::IntArrayRef list : {stride, padding, dilation}) {
    if (list.size() != 1 && std::ssize(list) != axes) return {};
  }

  at::DimVector sizes{x.size(0), weight.size(0)};
  for (int64_t axis = 0; axis < axes; ++axis) {
    const auto of = [axis](at::IntArrayRef list) { return list[list.size() == 1 ? 0 : axis]; };
    const int64_t reach = of(dilation) * (weight.size(axis + 2) - 1) + 1;
    const int64_t room = x.size(axis + 2) + 2 * of(padding) - reach;
    if (of(stride) < 1 || of(dilation) < 1 || of(padding) < 0 || room < 0) return {};
    sizes.push_back(room / of(stride) + 1);
  }
  at::MemoryFormat format = x.suggest_memory_format();
  if (format == at::MemoryFormat::Contiguous) format = weight.suggest_memory_format();
  return {in_format(sizes, format, x.scalar_type())};
}

bool plain_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const OptionalTensor& mask, double dropout) {
  for (const at::Tensor& x : {query, key, value}) {
    if (x.dim() != 4 || x.numel() == 0 || x.size(0) != query.size(0)) return false;
  }
  if (dropout != 0 || !floating(query, key, value) || query.size(3) != key.size(3)) return false;
  if (key.sizes().slice(1, 2) != value.sizes().slice(1, 2)) return false;
  if (query.size(1) % key.size(1) != 0) return false;
  if (!mask || !mask->defined()) return true;
  return !mask->requires_grad() && floating(query, *mask) &&
         broadcasts_to(*mask, {query.size(0), query.size(1), query.size(2), key.size(2)});
}

Results attention_results(const at::Tensor& query, const at::Tensor& value) {
  Result output = like(query)[0];
  if (value.size(3) != query.size(3)) {
    output = {{query.size(0), query.size(1), query.size(2), value.size(3)}, {}, output.dtype};
  }
  Results results(7, Result{{0}, {}, at::kLong});
  results[0] = output;
  results[1].dtype = at::kFloat;
  return results;
}

}  // namespace torch_ort::aten_ops
