#include "runtime/graph/bags.h"

#include "runtime/graph/ops.h"

namespace torch_ort::graph {

Value bags_of(Value starts, const Dim& count) {
  Builder& g = starts.builder();
  const Value opened =
      scatter_add(full(g, {DType::Int64, {count + 1}}, 0), starts, full(g, starts.type(), 1), 0);
  return narrow(cumsum(opened, 0), 0, 0, count) - 1;
}

Value bag_sums(Value weight, Value rows, Value starts, std::optional<Value> factors) {
  Values operands{weight, rows, starts};
  if (factors) operands.push_back(widen(*factors));
  return weight.builder().add(Op::BagSums, operands,
                              {compute_type(weight.dtype()), {starts.size(0), weight.size(1)}});
}

Value bag_sums_body(const Node& node, const Values& inputs) {
  const Value rows = inputs[1];
  Value vectors = widen(gather(inputs[0], rows, 0));
  if (inputs.size() > 3) vectors = vectors * unsqueeze(inputs[3], 1);
  return scatter_add(full(rows.builder(), node.type, 0),
                     unsqueeze(bags_of(inputs[2], rows.size(0)), 1), vectors, 0);
}

}  // namespace torch_ort::graph
