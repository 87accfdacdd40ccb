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

// The results of a node of either function, in simpler ops.
Values attention_body(const Node& node, const Values& inputs);

}  // namespace torch_ort::graph
