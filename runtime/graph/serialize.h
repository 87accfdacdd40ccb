#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/graph/graph.h"

namespace torch_ort::graph {

inline constexpr int64_t kOpset = 23;
inline constexpr const char* kCustomDomain = "torch_ort";

// A node that computes some values of a graph from others, in place of the nodes between them. Its
// first input is `sizes`.
struct CustomNode {
  std::string_view op;
  Shape sizes;
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;
  Attributes attributes;
};

// An ONNX model that holds no sizes, so that graphs that differ only in sizes have equal bytes.
// Its inputs are the graph's inputs that are not frozen, then its scalars, then one int64 tensor
// for each of `sizes`.
struct SizeFreeModel {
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

// The graph has concrete sizes, and no functions or guards but those that `custom` replaces. The
// `frozen` inputs become external initializers, whose data the session must be given.
SizeFreeModel serialize_without_sizes(const Graph& graph,
                                      const std::vector<CustomNode>& custom = {},
                                      const std::vector<size_t>& frozen = {});

// What the inputs and outputs of an exported model are called.
struct Signature {
  struct Input {
    std::string name;
    std::optional<std::string_view> weight;  // the bytes of an input that is stored in the model
  };

  struct Symbol {
    std::string name;
    size_t input;
    int64_t axis;
  };

  std::vector<Input> inputs;  // the graph's inputs, then its scalars
  std::vector<std::string> outputs;
  std::vector<Symbol> symbols;
};

// A model for other programs to run. Symbolic sizes become arithmetic on the shapes of its inputs.
std::string serialize_standalone(const Graph& graph, const Signature& signature);

}  // namespace torch_ort::graph
