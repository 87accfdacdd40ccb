#pragma once

#include <ATen/core/Tensor.h>

#include "runtime/graph/recurrence.h"

namespace torch_ort::runtime::library {

using RecurrentLayer = graph::RecurrentLayer<at::Tensor>;

// These loop over ATen's ops, on any device, and can be differentiated.
at::Tensor recurrent_states(const RecurrentLayer& layer);
at::Tensor recurrent_gates(const RecurrentLayer& layer, const at::Tensor& states);
std::vector<at::Tensor> recurrent_gradients(const RecurrentLayer& layer, const at::Tensor& states,
                                            const at::Tensor& grad);

// The same by cuDNN, for a layer whose steps are all active.
at::Tensor cudnn_states(const RecurrentLayer& layer);
std::vector<at::Tensor> cudnn_gradients(const RecurrentLayer& layer, const at::Tensor& grad);

}  // namespace torch_ort::runtime::library
