#pragma once

// The bodies of composite ops and functions. An executor keeps the ones that it has a faster way
// to run, and inlines the rest.

#include <functional>

#include "runtime/graph/builder.h"

namespace torch_ort::graph {

// Replaces each composite op and function that `keep` rejects with its body.
Graph inline_bodies(const Graph& graph, const std::function<bool(const Node&)>& keep);

struct Moments {
  Value mean;
  Value variance;  // biased
};

Moments moments(Value x, const Ints& axes);

// Softmax, with zeros for a row that is masked throughout.
Value masked_softmax(Value x, int64_t axis);

// The result of a function at an index from 1 up.
Value extra(Value first, int64_t index, TensorType type);

}  // namespace torch_ort::graph
