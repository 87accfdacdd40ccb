#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/graph/graph.h"

namespace torch_ort::graph {

inline constexpr int64_t kOpset = 23;
// From this one on, the ops that are written mean the same.
inline constexpr int64_t kOldestOpset = 20;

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

  // A run fails with the message unless the size is 0.
  struct Assumption {
    Dim breach;
    std::string message;
  };

  // The graph's inputs, then its scalars. Scalars that are left out are drawn at random on each
  // run, which suits the seeds of random ops.
  std::vector<Input> inputs;
  std::vector<std::string> outputs;
  std::vector<Symbol> symbols;
  std::vector<Assumption> assumptions;
  int64_t opset = kOpset;
};

// A model for other programs to run. Symbolic sizes become arithmetic on the shapes of its inputs.
std::string serialize_standalone(const Graph& graph, const Signature& signature);

}  // namespace torch_ort::graph
