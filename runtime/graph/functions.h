#pragma once

// The bodies of composite ops and functions. An executor keeps the ones that it has a faster way
// to run, and inlines the rest.

#include <functional>
#include <optional>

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

// The operands of Attention. Each is (batch, heads, positions, features), and the mask is added.
struct AttentionOperands {
  Value query;
  Value key;
  Value value;
  std::optional<Value> mask;
  bool causal = false;
  std::optional<double> scale;
};

Value attention(const AttentionOperands& operands);
Value attention_scale(const AttentionOperands& operands);
// The scaled and masked logits, in the compute type.
Value attention_scores(const AttentionOperands& operands);
// Keys or values with each head repeated for the query heads that share it.
Value repeat_heads(Value x, const Dim& heads);

}  // namespace torch_ort::graph
