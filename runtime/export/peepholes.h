#pragma once

#include "runtime/graph/graph.h"

namespace torch_ort::runtime::exporting {

// Drops what changes no value: the sum of an integer and 0, and an Expand that its user would
// broadcast anyway.
graph::Graph drop_idle_nodes(const graph::Graph& graph);

// ONNX Runtime's MaxPool loses NaN, and the general fix is a second pool that leaves its blocked
// layout. After a Relu, a window's mean is NaN only if the window holds one, and ops that stay in
// that layout can add it back: MaxPool(x) + HardSigmoid(AveragePool(x)), where the second term is
// clip(-mean - 1, 0, 1).
graph::Graph keep_nan_in_rectified_pools(const graph::Graph& graph);

// Models spell out `x * rsqrt(mean(x * x, -1) + epsilon) * weight`. This makes it the
// RMSNormalization of opset 23.
graph::Graph fuse_rms_norms(const graph::Graph& graph);

// For older opsets, this makes it `x / sqrt(mean(pow(x, 2), -1) + epsilon) * weight`, which ONNX
// Runtime fuses. Its transformer optimizer raises on a mean of `x * x`.
graph::Graph respell_rms_norms(const graph::Graph& graph);

// ONNX Runtime's Max and Min of -0.0 and a bound of 0 give the bound. Its Clip keeps the sign, as
// PyTorch's clamp does.
graph::Graph clip_at_zero(const graph::Graph& graph);

}  // namespace torch_ort::runtime::exporting
