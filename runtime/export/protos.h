#pragma once

// Passes over the flat list of nodes that file_writer.cpp makes, in which sizes are values too.

#include <onnx-ml.pb.h>

#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

namespace torch_ort::runtime::exporting {

using Names = std::set<std::string>;
using Renaming = std::map<std::string, std::string>;
using NodeProtos = std::vector<onnx::NodeProto*>;

// Those of the nodes that it takes to compute the values, in order.
NodeProtos needed(std::span<onnx::NodeProto* const> nodes, Names values);

// Removes Identity nodes, repeated nodes and constants, and all that the roots do not need. The
// roots are updated to the names that remain.
void remove_redundancy(onnx::GraphProto& graph, std::vector<std::string>& roots);

// Gives each value its name in `given`, or else one after its op that is not `taken`.
void name_values(onnx::GraphProto& graph, Renaming given, Names taken);

}  // namespace torch_ort::runtime::exporting
