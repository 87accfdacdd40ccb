#pragma once

// Rewrites that change no result, for the sake of the tools that read a file: ONNX Runtime's
// quantizers and its transformer optimizer.

#include <functional>

#include "runtime/graph/graph.h"

namespace torch_ort::runtime::exporting {

// An attention mask hides a score by adding a number of at least this magnitude.
inline constexpr double kMaskMagnitude = 1e4;

// The static quantizer rounds the operands of every Add and Softmax to 256 levels, and a mask's
// huge numbers would leave one level for all the scores. It leaves these equivalent ops alone:
//
//   Softmax(Add(scores, mask))  ->  Exp(LogSoftmax(Sum(scores, mask)))
//
// `may_be_mask` is asked about an Input, by its position.
graph::Graph keep_masks_unquantized(const graph::Graph& graph,
                                    const std::function<bool(size_t)>& may_be_mask);

// The static quantizer also rounds float32 arithmetic that computes indices from positions, as
// T5's buckets do. Such an Add becomes a Sum, and such a Mul runs in float64 and is rounded back.
graph::Graph keep_indices_unquantized(const graph::Graph& graph);

// The transformer optimizer raises on a LayerNormalization with no bias, so this adds one of zeros.
graph::Graph add_norm_biases(const graph::Graph& graph);

}  // namespace torch_ort::runtime::exporting
