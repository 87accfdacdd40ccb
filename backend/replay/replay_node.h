#pragma once

// A replay that needs gradients is one node of autograd's graph, or one for each group of results
// that have nothing in common.

#include "backend/replay/derivative.h"
#include "backend/replay/frame.h"

namespace torch_ort::backend {

// Makes the derivative's outputs, among the `sources` of a replay, those of a new node.
void attach_node(const std::shared_ptr<const Derivative>& derivative, Frame& frame,
                 std::span<const at::Tensor* const> sources);

// Sets `flag` when a backward pass that builds a graph comes to the tensor.
void watch_for_second_derivative(const at::Tensor& tensor, SharedFlag flag);

}  // namespace torch_ort::backend
