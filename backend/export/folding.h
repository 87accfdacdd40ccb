#pragma once

// Computes ahead what depends on weights and constants alone, so that a weight stands next to its
// MatMul or Conv, where quantizers look for it.

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

#include "runtime/graph/graph.h"

namespace torch_ort::backend {

// One input of a graph that is to be written.
struct ModelInput {
  // Whether a weight is, or comes from, a tensor that requires a gradient or a parameter that
  // requires none.
  enum class Training : uint8_t { None, Learned, Frozen };

  std::string name;
  at::Tensor weight;  // undefined for what the model is given when it runs
  Training training = Training::None;
  bool is_kept = false;  // it is stored as it is, so that it can be trained or replaced

  bool is_foldable() const { return weight.defined() && !is_kept; }
};

// The results that it folds become further inputs. It also folds batch norms into convolutions.
graph::Graph fold_constants(const graph::Graph& graph, std::vector<ModelInput>& inputs);

// By node: whether it depends on foldable weights and fixed sizes alone.
std::vector<bool> find_constants(const graph::Graph& graph, const std::vector<ModelInput>& inputs);

}  // namespace torch_ort::backend
