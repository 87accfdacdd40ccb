#pragma once

#include <string>
#include <vector>

#include "runtime/graph/graph.h"

namespace torch_ort::graph {

inline constexpr int64_t kOpset = 23;

// An ONNX model that holds no sizes, so that graphs that differ only in sizes have equal bytes.
// Its inputs are the graph's inputs, then its scalars, then one int64 tensor for each of `sizes`.
struct SizeFreeModel {
  struct SizeInput {
    Ints values;
    bool is_scalar = false;
  };

  std::string bytes;
  std::vector<std::string> input_names;
  std::vector<std::string> output_names;
  std::vector<SizeInput> sizes;
};

// The graph has concrete sizes, and neither functions nor guards.
SizeFreeModel serialize_without_sizes(const Graph& graph);

}  // namespace torch_ort::graph
