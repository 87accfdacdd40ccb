#pragma once

// The functions Attention and AttentionGrad.

#include <optional>

#include "runtime/graph/builder.h"

namespace torch_ort::graph {

// The tensors are (batch, heads, positions, features), and the mask is added. As the inputs of a
// node, they come in this order.
struct AttentionOperands {
  struct Dropout {
    double chance;
    Value seed;
    Value offset;
  };

  Value query;
  Value key;
  Value value;
  std::optional<Value> mask;
  bool causal = false;
  std::optional<double> scale;
  std::optional<Dropout> dropout;
};

// The output and its logsumexp. With dropout, also the seed and the offset with which the same
// executor drops the same weights in the gradients.
Values attention(const AttentionOperands& operands);
// The gradients of the query, the key and the value.
Values attention_gradients(const AttentionOperands& operands, Value grad, Value output,
                           Value logsumexp);

AttentionOperands operands_of(const Node& node, const Values& inputs);

// Keys or values with each head repeated for the query heads that share it.
Value repeat_heads(Value x, const Dim& heads);

// The scaled and masked logits, from the products of queries and keys in the compute type.
Value scores_of(const AttentionOperands& operands, Value products);

// The results of a node of either function, in simpler ops.
Values attention_body(const Node& node, const Values& inputs);

}  // namespace torch_ort::graph
