#include "runtime/graph/recurrence.h"

#include "runtime/graph/functions.h"
#include "runtime/graph/ops.h"

namespace torch_ort::graph {
namespace {

struct ValueOps {
  static int64_t length(Value x) { return x.size(0).number(); }
  static Value steps(Value x, int64_t first, int64_t count) { return narrow(x, 0, first, count); }
  static Value at(Value x, int64_t step) {
    return reshape(steps(x, step, 1), {x.size(1), x.size(2)});
  }
  static Value append(Value a, Value b) { return concat({a, b}, 0); }
  static Value join(const Values& parts) { return concat(parts, parts[0].rank() - 1); }
  static Value zeros_like(Value x) { return full(x.builder(), x.type(), 0); }
  static Value sigmoid(Value x) { return 1 / (1 + exp(-x)); }
  static Value linear(Value x, Value weight, Value bias) {
    return matmul(x, swap_axes(weight, 0, 1)) + bias;
  }
  static Value summed(Value x) { return flatten(sum(x, {0, 1})); }

  static Value summed_outer(Value a, Value b) {
    const Dim rows = a.size(0) * a.size(1);
    return matmul(swap_axes(reshape(a, {rows, a.size(2)}), 0, 1), reshape(b, {rows, b.size(2)}));
  }

  static Value stack(Values steps) {
    for (Value& step : steps) step = unsqueeze(step, 0);
    return concat(steps, 0);
  }

  static Values split(Value x, int64_t count) {
    const Dim size = x.size(-1) / count;
    Values parts;
    for (int64_t i = 0; i < count; ++i) parts.push_back(narrow(x, x.rank() - 1, size * i, size));
    return parts;
  }
};

Value add_node(Op op, const RecurrentLayer<Value>& layer, const Values& more, TensorType type,
               bool has_gates) {
  Values inputs{layer.input,         layer.state,      layer.input_weight,
                layer.hidden_weight, layer.input_bias, layer.hidden_bias};
  if (layer.active) inputs.push_back(*layer.active);
  inputs.insert(inputs.end(), more.begin(), more.end());
  return layer.input.builder().add(op, inputs, std::move(type),
                                   {{"is_lstm", int64_t{layer.is_lstm}},
                                    {"is_reversed", int64_t{layer.is_reversed}},
                                    {"is_masked", int64_t{layer.active.has_value()}},
                                    {"has_gates", int64_t{has_gates}}});
}

Value add_states(const RecurrentLayer<Value>& layer, bool has_gates) {
  const Value state = layer.state;
  return add_node(
      Op::Recurrence, layer, {},
      {state.dtype(),
       {layer.input.size(0) + int64_t{layer.is_lstm}, state.size(0), layer.hidden_weight.size(1)}},
      has_gates);
}

}  // namespace

Value recurrence(const RecurrentLayer<Value>& layer) {
  return add_states(layer, /*has_gates=*/false);
}

Values recurrence_with_gates(const RecurrentLayer<Value>& layer) {
  const Value states = add_states(layer, /*has_gates=*/true);
  const Dim width = layer.hidden_weight.size(0) + layer.hidden_weight.size(1);
  return {states, extra(states, 1, {states.dtype(), {layer.input.size(0), states.size(1), width}})};
}

Values recurrence_gradients(const RecurrentLayer<Value>& layer, std::optional<Value> gates,
                            Value states, Value grad) {
  const Values more = gates ? Values{*gates, states, grad} : Values{states, grad};
  const Value first =
      add_node(Op::RecurrenceGrad, layer, more, layer.input.type(), gates.has_value());
  Values results{first};
  for (int64_t index = 1; index < 6; ++index)
    results.push_back(extra(first, index, first.input(index).type()));
  return results;
}

Values recurrence_body(const Node& node, const Values& inputs) {
  const Recurrent<Value, ValueOps> layer(RecurrentLayer<Value>::of(node, inputs));
  if (node.op == Op::RecurrenceGrad) return layer.gradients(inputs.end()[-2], inputs.back());
  const Value states = layer.states();
  return has_gates(node) ? Values{states, layer.gates_of(states)} : Values{states};
}

}  // namespace torch_ort::graph
