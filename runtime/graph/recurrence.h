#pragma once

// The functions Recurrence and RecurrenceGrad: one direction of one layer of an LSTM or a GRU, over
// a whole sequence. The formulas are templates, so that the same ones give the functions' bodies
// from graph values, and the library's loop from ATen's tensors.

#include <algorithm>
#include <optional>
#include <vector>

#include "runtime/graph/builder.h"

namespace torch_ort::graph {

// As the inputs of a node, the tensors come in this order.
template <class T>
struct RecurrentLayer {
  T input;  // (steps, batch, features)
  T state;  // (batch, hidden) before the first step. An LSTM's has the cell beside that
  T input_weight;
  T hidden_weight;
  T input_bias;
  T hidden_bias;
  std::optional<T> active;  // (steps, batch, 1). Where it is false, the state stays as it is
  bool is_lstm;
  bool is_reversed;

  static RecurrentLayer of(const Node& node, const std::vector<T>& x) {
    const bool is_masked = node.attribute<int64_t>("is_masked") != 0;
    return {x[0],
            x[1],
            x[2],
            x[3],
            x[4],
            x[5],
            is_masked ? std::optional(x[6]) : std::nullopt,
            node.attribute<int64_t>("is_lstm") != 0,
            node.attribute<int64_t>("is_reversed") != 0};
  }
};

// The output of each step. An LSTM's last cell follows them, as one more step.
Value recurrence(const RecurrentLayer<Value>& layer);
// That, and the gates of each step. After an LSTM's comes its cell, and after a GRU's the part of
// the candidate that is reset. A step that is not active has zeros.
Values recurrence_with_gates(const RecurrentLayer<Value>& layer);
// The gradients of the layer's first six tensors, given that of the states. The gates only save
// work.
Values recurrence_gradients(const RecurrentLayer<Value>& layer, std::optional<Value> gates,
                            Value states, Value grad);
// Whether a node of either function gives the gates, or takes them.
inline bool has_gates(const Node& node) { return node.attribute<int64_t>("has_gates") != 0; }
// The results of a node of either function, with the steps written out.
Values recurrence_body(const Node& node, const Values& inputs);

// `Ops` has the few operations that are spelled differently for each kind of tensor.
template <class T, class Ops>
class Recurrent {
 public:
  explicit Recurrent(RecurrentLayer<T> layer)
      : layer_(std::move(layer)), order_(axis_range(0, Ops::length(layer_.input))) {
    if (layer_.is_reversed) std::reverse(order_.begin(), order_.end());
  }

  T states() const {
    const T from_input = Ops::linear(layer_.input, layer_.input_weight, layer_.input_bias);
    std::vector<T> outputs(order_.size(), layer_.state);
    std::vector<T> state = halves(layer_.state);
    for (const int64_t step : order_) {
      const std::vector<T> g = gates(Ops::at(from_input, step), state[0]);
      if (layer_.is_lstm) state[1] = where_active(step, g[1] * state[1] + g[0] * g[2], state[1]);
      const T next = layer_.is_lstm ? g[3] * tanh(state[1]) : g[2] + g[1] * (state[0] - g[2]);
      outputs[step] = state[0] = where_active(step, next, state[0]);
    }
    if (layer_.is_lstm) outputs.push_back(state[1]);
    return Ops::stack(outputs);
  }

  T gates_of(const T& states) const {
    const std::vector<T> first = halves(layer_.state);
    std::vector<T> g = gates(Ops::linear(layer_.input, layer_.input_weight, layer_.input_bias),
                             before_each_step(first[0], states));
    if (layer_.is_lstm) g.push_back(cells(g, first[1]));
    const T all = Ops::join(g);
    return layer_.active ? where(*layer_.active, all, Ops::zeros_like(all)) : all;
  }

  // The gates are computed again, for all steps at once, so that the loop only multiplies.
  std::vector<T> gradients(const T& states, const T& grad) const {
    const std::vector<T> first = halves(layer_.state);
    const T old = before_each_step(first[0], states);
    const std::vector<T> g =
        gates(Ops::linear(layer_.input, layer_.input_weight, layer_.input_bias), old);
    const Slopes slopes = layer_.is_lstm ? lstm_slopes(g, first[1]) : gru_slopes(g, old);

    std::vector<T> to_state(order_.size(), grad);
    std::vector<T> to_gates(order_.size(), grad);
    const T zeros = Ops::zeros_like(first[0]);
    T carried = zeros;
    T to_cell = layer_.is_lstm ? Ops::at(grad, std::ssize(order_)) : zeros;
    for (auto step = order_.rbegin(); step != order_.rend(); ++step) {
      const T total = Ops::at(grad, *step) + carried;
      const T own = to_state[*step] = where_active(*step, total, zeros);
      const T kept = layer_.is_lstm
                         ? where_active(*step, to_cell, zeros) + own * Ops::at(slopes.inner, *step)
                         : own;
      const T spread =
          layer_.is_lstm ? Ops::join({kept, kept, kept, own}) : Ops::join({kept, kept, kept});
      to_gates[*step] = spread * Ops::at(slopes.gates, *step);
      const T through_gates = matmul(to_gates[*step], layer_.hidden_weight);
      const T direct = kept * Ops::at(g[1], *step);
      if (layer_.is_lstm) to_cell = where_active(*step, direct, to_cell);
      carried = where_active(*step, layer_.is_lstm ? through_gates : through_gates + direct, total);
    }

    const T of_hidden = Ops::stack(to_gates);
    T of_input = of_hidden;
    if (!layer_.is_lstm) {
      const std::vector<T> parts = Ops::split(of_hidden, 3);
      of_input = Ops::join({parts[0], parts[1], Ops::stack(to_state) * slopes.inner});
    }
    return {matmul(of_input, layer_.input_weight),
            layer_.is_lstm ? Ops::join({carried, to_cell}) : carried,
            Ops::summed_outer(of_input, layer_.input),
            Ops::summed_outer(of_hidden, old),
            Ops::summed(of_input),
            Ops::summed(of_hidden)};
  }

 private:
  struct Slopes {
    T inner;  // an LSTM's output by its cell, or a GRU's by the sum in its candidate
    T gates;  // the state by each sum that the hidden weight adds to
  };

  std::vector<T> halves(const T& state) const {
    return layer_.is_lstm ? Ops::split(state, 2) : std::vector<T>{state};
  }

  T where_active(int64_t step, const T& a, const T& b) const {
    return layer_.active ? where(Ops::at(*layer_.active, step), a, b) : a;
  }

  T before_each_step(const T& initial, const T& states) const {
    const T first = Ops::stack({initial});
    const T rest = Ops::steps(states, layer_.is_reversed ? 1 : 0, std::ssize(order_) - 1);
    return layer_.is_reversed ? Ops::append(rest, first) : Ops::append(first, rest);
  }

  // An LSTM's are input, forget, candidate and output. A GRU's are reset, update and candidate, and
  // then the part of the candidate that is reset.
  std::vector<T> gates(const T& from_input, const T& hidden) const {
    const T from_hidden = Ops::linear(hidden, layer_.hidden_weight, layer_.hidden_bias);
    if (layer_.is_lstm) {
      const std::vector<T> sums = Ops::split(from_input + from_hidden, 4);
      return {Ops::sigmoid(sums[0]), Ops::sigmoid(sums[1]), tanh(sums[2]), Ops::sigmoid(sums[3])};
    }
    const std::vector<T> x = Ops::split(from_input, 3);
    const std::vector<T> h = Ops::split(from_hidden, 3);
    const T reset = Ops::sigmoid(x[0] + h[0]);
    return {reset, Ops::sigmoid(x[1] + h[1]), tanh(x[2] + reset * h[2]), h[2]};
  }

  T cells(const std::vector<T>& g, T cell) const {
    const T added = g[0] * g[2];
    std::vector<T> all(order_.size(), cell);
    for (const int64_t step : order_) {
      all[step] = cell =
          where_active(step, Ops::at(g[1], step) * cell + Ops::at(added, step), cell);
    }
    return Ops::stack(all);
  }

  static T sigmoid_slope(const T& y) { return y * (1 - y); }
  static T tanh_slope(const T& y) { return 1 - y * y; }

  Slopes lstm_slopes(const std::vector<T>& g, const T& first_cell) const {
    const T cell = cells(g, first_cell);
    const T old_cell = before_each_step(first_cell, cell);
    const T squashed = tanh(cell);
    return {g[3] * tanh_slope(squashed),
            Ops::join({g[2] * sigmoid_slope(g[0]), old_cell * sigmoid_slope(g[1]),
                       g[0] * tanh_slope(g[2]), squashed * sigmoid_slope(g[3])})};
  }

  static Slopes gru_slopes(const std::vector<T>& g, const T& old) {
    const T inner = (1 - g[1]) * tanh_slope(g[2]);
    return {inner, Ops::join({inner * g[3] * sigmoid_slope(g[0]),
                              (old - g[2]) * sigmoid_slope(g[1]), inner * g[0]})};
  }

  RecurrentLayer<T> layer_;
  Ints order_;  // of the steps
};

}  // namespace torch_ort::graph
