#pragma once

// An Onnx node stands for any op of ONNX's that is not among the graph's own. No executor runs one:
// it exists between the choice of ONNX's op for a composite and the writing of the file.

#include <string>

#include "runtime/graph/aten_call.h"

namespace torch_ort::runtime::exporting {

// Attributes for the writer. All others are ONNX's.
inline constexpr std::string_view kOpType = "@op";
inline constexpr std::string_view kAbsent = "@absent";  // the positions of omitted operands
inline constexpr std::string_view kDtypes = "@dtypes";  // of the results, if these are Extra nodes
inline constexpr std::string_view kRanks = "@ranks";    // of those results
inline constexpr std::string_view kProto = "@proto";  // a NodeProto with a name or more attributes
inline constexpr std::string_view kSerial = "@serial";  // keeps equal nodes from being merged
// The op type of size_vector().
inline constexpr std::string_view kSizes = "@sizes";

graph::Values onnx_node(graph::Builder& g, std::string op, const graph::OptionalValues& operands,
                        const graph::TensorTypes& results, graph::Attributes attributes = {});

// For an op that has one result, and whose first operand is present.
inline graph::Value onnx_op(std::string op, const graph::OptionalValues& operands,
                            graph::TensorType result, graph::Attributes attributes = {}) {
  return onnx_node(operands.front().value().builder(), std::move(op), operands, {std::move(result)},
                   std::move(attributes))[0];
}

// An int64 vector that holds these sizes.
graph::Value size_vector(graph::Builder& g, graph::Shape sizes);

// The ONNX op that a node is written as.
std::string_view op_type(const graph::Node& node);

// The value of a Constant.
std::optional<double> literal_of(graph::Value x);

}  // namespace torch_ort::runtime::exporting
