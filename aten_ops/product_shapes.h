#pragma once

// The shape helpers of linear layers, and of products in narrow types or in groups. They follow the
// rules in shapes.h.

#include "aten_ops/shapes.h"

namespace torch_ort::aten_ops {

bool is_plain_linear(const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias);
Results linear_result(const at::Tensor& input, const at::Tensor& weight);
// The sum of the losses, and its gradients of the linear layer's three operands.
inline Results head_results(const at::Tensor& hidden, const at::Tensor& weight,
                            const at::Tensor& target) {
  if (hidden.dim() != 2 || target.sizes() != hidden.sizes().slice(0, 1) || !not_double(hidden))
    return {};
  return {{{}, {}, at::kFloat},
          {at::DimVector(hidden.sizes()), {}, at::kFloat},
          {at::DimVector(weight.sizes()), {}, at::kFloat},
          {{weight.size(0)}, {}, at::kFloat}};
}

// The weight that these codes stand for (runtime/graph/quantized.h), and a linear layer with it.
Results dequantized(const at::Tensor& codes, const at::Tensor& scales, const OptionalTensor& zeros,
                    std::string_view format, int64_t block);
Results quantized_product(const at::Tensor& input, const Results& weight, int64_t block,
                          const OptionalTensor& bias);
Results looked_up(const at::Tensor& codes, const at::Tensor& levels, const at::Tensor& scales,
                  int64_t block, const OptionalTensor& offset);
Results int8_product(const at::Tensor& a, const at::Tensor& b);
Results product_with_int8(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& scales);
Results packed_int4(const at::Tensor& pairs, int64_t inner_tiles);
Results product_with_cpu_int4(const at::Tensor& x, const at::Tensor& packed, int64_t group,
                              const at::Tensor& scales);
Results product_with_int4(const at::Tensor& x, const at::Tensor& packed, int64_t group,
                          const at::Tensor& scales);
// Each scale is one number, or one for each row of `a` and each column of `b`.
Results scaled_product(const at::Tensor& a, const at::Tensor& b, const at::Tensor& a_scale,
                       const at::Tensor& b_scale, const OptionalTensor& bias,
                       std::optional<at::ScalarType> dtype);
Results grouped_product(const at::Tensor& a, const at::Tensor& b, const OptionalTensor& offsets);
Results grouped_gradients(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& ends,
                          const at::Tensor& grad);

// Of a recurrent layer, as runtime/graph/recurrence.h has them.
inline Results states_and_gates(const at::Tensor& input, const at::Tensor& hidden_weight,
                                bool is_lstm) {
  const int64_t hidden = hidden_weight.size(1);
  return {
      {{input.size(0) + int64_t{is_lstm}, input.size(1), hidden}, {}, input.scalar_type()},
      {{input.size(0), input.size(1), hidden_weight.size(0) + hidden}, {}, input.scalar_type()}};
}

}  // namespace torch_ort::aten_ops
