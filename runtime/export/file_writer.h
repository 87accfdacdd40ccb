#pragma once

// Writes a graph with symbolic sizes as the nodes of an ONNX file, for other programs to run.

#include <optional>
#include <string>
#include <vector>

#include "runtime/export/size_algebra.h"

namespace torch_ort::runtime::exporting {

// A symbol is an axis of one of the graph's outputs or, with no axis, its only element.
struct SymbolSource {
  size_t output;
  std::optional<int64_t> axis;
};

// The graph's outputs are the file's, then those that must be computed for the sake of a check, and
// last the sources of symbols.
struct Interface {
  std::vector<std::string> inputs;  // a name for each of the graph's, weights included
  std::vector<std::string> outputs;
  size_t checks = 0;
  std::vector<SymbolSource> symbols;
};

struct WrittenGraph {
  // A GraphProto that has nodes and small constants, but no inputs, outputs or weights.
  std::string bytes;
  std::vector<bool> is_input_read;
};

// The graph has no functions or guards. Its scalars are seeds, which the file draws at each run.
WrittenGraph write_graph(const graph::Graph& graph, const Interface& interface,
                         SizeAlgebra& algebra);

}  // namespace torch_ort::runtime::exporting
