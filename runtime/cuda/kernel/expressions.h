#pragma once

// The CUDA C++ for types, literals and ops. The names that it uses are in device/prelude.cuh.

#include <string>
#include <string_view>
#include <vector>

#include "runtime/graph/dtype.h"
#include "runtime/graph/op.h"

namespace torch_ort::runtime::cuda {

std::string_view memory_type(graph::DType dtype);
// Narrower floating types are floats between their load and their store, rounded after every op.
std::string_view register_type(graph::DType dtype);

std::string converted(std::string_view expression, graph::DType dtype);
std::string literal(graph::Number number, graph::DType dtype);
// An elementwise op other than a cast, whose result has this dtype.
std::string expression(graph::Op op, graph::DType dtype, const std::vector<std::string>& operands);
std::string cast_expression(graph::DType from, graph::DType to, const std::string& operand);
// The value that a reduction of this dtype starts from.
graph::Number neutral_element(graph::Op op, graph::DType dtype);

}  // namespace torch_ort::runtime::cuda
