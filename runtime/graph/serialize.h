#pragma once

#include <string>
#include <vector>

#include "runtime/graph/graph.h"

namespace torch_ort::graph {

inline constexpr int64_t kOpset = 23;

// With sizes as inputs, graphs that differ only in sizes have equal bytes. A provider that compiles
// its part of a model needs them as constants.
enum class Sizes : uint8_t { Inputs, Constants };

// An ONNX model whose inputs are the graph's inputs that are not frozen, then its scalars, then one
// int64 tensor for each of `sizes`.
struct SessionModel {
  struct SizeInput {
    Ints values;
    bool is_scalar = false;
  };

  std::string bytes;
  std::vector<std::string> input_names;
  std::vector<std::string> frozen_names;
  std::vector<std::string> output_names;
  std::vector<SizeInput> sizes;
};

// The graph has concrete sizes, and no functions or guards. The
// `frozen` inputs become external initializers, whose data the session must be given.
SessionModel serialize_for_session(const Graph& graph, Sizes sizes,
                                   const std::vector<size_t>& frozen = {});

// A model for other programs to run, with the names input_0, scalar_0, output_0 and so on. The
// graph is as serialize_for_session() takes it.
std::string serialize_standalone(const Graph& graph);

}  // namespace torch_ort::graph
