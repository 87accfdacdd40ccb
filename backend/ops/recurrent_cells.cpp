// The LSTM and GRU cells that PyTorch expects of an accelerator, written in ops that have rules.
// They have no CPU kernels to fall back to.

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/rsub.h>
#include <ATen/ops/sigmoid_backward.h>
#include <ATen/ops/tanh_backward.h>
#include <ATen/ops/zeros_like.h>
#include <torch/library.h>

#include "backend/on_claim.h"

namespace torch_ort::backend {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

Tensor plus(const Tensor& x, const OptionalTensor& term) {
  return term && term->defined() ? x + *term : x;
}

// The third result is what backward needs: the gates, after their activations.
std::tuple<Tensor, Tensor, Tensor> lstm_cell(const Tensor& input_gates, const Tensor& hidden_gates,
                                             const Tensor& cell, const OptionalTensor& input_bias,
                                             const OptionalTensor& hidden_bias) {
  const auto sums = (plus(input_gates, input_bias) + plus(hidden_gates, hidden_bias)).chunk(4, 1);
  const Tensor input = sums[0].sigmoid();
  const Tensor forget = sums[1].sigmoid();
  const Tensor candidate = sums[2].tanh();
  const Tensor output = sums[3].sigmoid();
  const Tensor next = forget * cell + input * candidate;
  return {output * next.tanh(), next, at::cat({input, forget, candidate, output}, 1)};
}

std::tuple<Tensor, Tensor, Tensor> lstm_cell_backward(const OptionalTensor& grad_hidden,
                                                      const OptionalTensor& grad_next,
                                                      const Tensor& cell, const Tensor& next,
                                                      const Tensor& saved, bool has_bias) {
  const auto gates = saved.chunk(4, 1);
  const Tensor grad = plus(at::zeros_like(next), grad_hidden);
  const Tensor squashed = next.tanh();
  const Tensor grad_cell = plus(at::tanh_backward(grad * gates[3], squashed), grad_next);
  const Tensor grad_gates = at::cat({at::sigmoid_backward(grad_cell * gates[2], gates[0]),
                                     at::sigmoid_backward(grad_cell * cell, gates[1]),
                                     at::tanh_backward(grad_cell * gates[0], gates[2]),
                                     at::sigmoid_backward(grad * squashed, gates[3])},
                                    1);
  return {grad_gates, grad_cell * gates[1], has_bias ? grad_gates.sum(0) : Tensor()};
}

std::tuple<Tensor, Tensor> gru_cell(const Tensor& input_gates, const Tensor& hidden_gates,
                                    const Tensor& hidden, const OptionalTensor& input_bias,
                                    const OptionalTensor& hidden_bias) {
  const auto from_input = plus(input_gates, input_bias).chunk(3, 1);
  const auto from_hidden = plus(hidden_gates, hidden_bias).chunk(3, 1);
  const Tensor reset = (from_input[0] + from_hidden[0]).sigmoid();
  const Tensor update = (from_input[1] + from_hidden[1]).sigmoid();
  const Tensor candidate = (from_input[2] + reset * from_hidden[2]).tanh();
  return {candidate + update * (hidden - candidate),
          at::cat({reset, update, candidate, hidden, from_hidden[2]}, 1)};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> gru_cell_backward(const Tensor& grad,
                                                                     const Tensor& saved,
                                                                     bool has_bias) {
  const auto parts = saved.chunk(5, 1);
  const auto& [reset, update, candidate, hidden, from_hidden] =
      std::tie(parts[0], parts[1], parts[2], parts[3], parts[4]);
  const Tensor grad_update = at::sigmoid_backward(grad * (hidden - candidate), update);
  const Tensor grad_candidate = at::tanh_backward(grad * at::rsub(update, 1), candidate);
  const Tensor grad_reset = at::sigmoid_backward(grad_candidate * from_hidden, reset);
  const Tensor grad_input = at::cat({grad_reset, grad_update, grad_candidate}, 1);
  const Tensor grad_hidden = at::cat({grad_reset, grad_update, grad_candidate * reset}, 1);
  return {grad_input, grad_hidden, grad * update, has_bias ? grad_input.sum(0) : Tensor(),
          has_bias ? grad_hidden.sum(0) : Tensor()};
}

IMPL_ON_CLAIM(aten, PrivateUse1, m) {
  m.impl("_thnn_fused_lstm_cell", lstm_cell);
  m.impl("_thnn_fused_lstm_cell_backward_impl", lstm_cell_backward);
  m.impl("_thnn_fused_gru_cell", gru_cell);
  m.impl("_thnn_fused_gru_cell_backward", gru_cell_backward);
}

// torch.compile traces through these in place of CUDA's kernels, without claiming the device.
TORCH_LIBRARY_FRAGMENT(torch_ort, m) {
  m.def("lstm_cell", lstm_cell);
  m.def("lstm_cell_backward", lstm_cell_backward);
  m.def("gru_cell", gru_cell);
  m.def("gru_cell_backward", gru_cell_backward);
}

}  // namespace
}  // namespace torch_ort::backend
