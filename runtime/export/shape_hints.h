#pragma once

// ONNX Runtime's symbolic shape inference, which `quant_pre_process` and the transformer optimizer
// run, derives an expression for each size, and stops where two expressions for one size meet. It
// gives `table[:n]` the length min(n, rows), for example. A Reshape to our own expression, which
// copies nothing, lets it go on:
//
//   Add(x, Slice(table, n))  ->  Add(x, Reshape(Slice(table, n), [n, 64]))

#include "runtime/export/file_writer.h"
#include "runtime/graph/graph.h"

namespace torch_ort::runtime::exporting {

// The graph's sizes must have been simplified by `algebra`.
graph::Graph add_shape_hints(const graph::Graph& graph, const Interface& interface,
                             SizeAlgebra& algebra);

}  // namespace torch_ort::runtime::exporting
