#pragma once

// The shape helpers of network layers and their gradients. They follow the rules in shapes.h.

#include "aten_ops/shapes.h"

namespace torch_ort::aten_ops {

Results layer_norm_results(const at::Tensor& x, at::IntArrayRef normalized,
                           const OptionalTensor& weight, const OptionalTensor& bias);
Results layer_norm_gradients(const at::Tensor& grad, const at::Tensor& x,
                             at::IntArrayRef normalized, const at::Tensor& mean,
                             const at::Tensor& rstd, const OptionalTensor& weight,
                             const OptionalTensor& bias);
// The last two of `per_channel` are the running mean and variance.
Results batch_norm_results(const at::Tensor& x, std::initializer_list<OptionalTensor> per_channel,
                           bool training);
Results batch_norm_gradients(const at::Tensor& grad, const at::Tensor& x,
                             const OptionalTensor& weight, const OptionalTensor& mean,
                             const OptionalTensor& spread);
// `sizes` is (batch, channels, positions).
Results group_norm_results(const at::Tensor& x, std::initializer_list<OptionalTensor> per_channel,
                           at::IntArrayRef sizes, int64_t groups);
Results group_norm_gradients(const at::Tensor& grad, const at::Tensor& x, const at::Tensor& mean,
                             const at::Tensor& rstd, const OptionalTensor& weight,
                             at::IntArrayRef sizes, int64_t groups);
// In training, the op also writes `noise`.
Results rrelu_results(const at::Tensor& x, const at::Tensor& noise, bool training);
Results weight_norm_results(const at::Tensor& direction, const at::Tensor& length, int64_t axis);
Results weight_norm_gradients(const at::Tensor& grad, const at::Tensor& direction,
                              const at::Tensor& length, const at::Tensor& norm, int64_t axis);

// Whether the Attention op covers these operands.
bool plain_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const OptionalTensor& mask);
Results attention_results(const at::Tensor& query);
Results attention_gradient_results(const at::Tensor& grad, const at::Tensor& query,
                                   const at::Tensor& key, const at::Tensor& value,
                                   const at::Tensor& output, const at::Tensor& logsumexp);
Results dropout_attention_results(const at::Tensor& query, bool keeps_logsumexp);
Results dropout_attention_gradient_results(const at::Tensor& grad, const at::Tensor& query,
                                           const at::Tensor& key, const at::Tensor& value,
                                           const at::Tensor& output, const at::Tensor& logsumexp);

// Whether the target and the class weights fit the input of a classification loss.
bool fits_classes(const at::Tensor& x, const at::Tensor& target, const OptionalTensor& weight);
Results spatial_nll_results(const at::Tensor& x, const at::Tensor& target, int64_t reduction);
Results margin_loss_result(const at::Tensor& x, const at::Tensor& target,
                           const OptionalTensor& weight, int64_t reduction);
Results loss_result(const at::Tensor& x, const at::Tensor& target, int64_t reduction);

}  // namespace torch_ort::aten_ops
