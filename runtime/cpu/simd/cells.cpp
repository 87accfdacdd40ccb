// One step of one sample of an LSTM or a GRU. runtime/graph/recurrence.h has the same formulas.

#include "runtime/cpu/simd/math.h"
#include "runtime/cpu/simd/simd.h"

namespace torch_ort::runtime::cpu::CPU_CAPABILITY {
namespace {

// A vector's worth of the hidden units, in rows that have a part for each gate.
struct Units {
  Floats get(const float* row, int64_t gate = 0) const { return load(row + at(gate), count); }
  void set(float* row, int64_t gate, Floats value) const { store(row + at(gate), value, count); }
  int64_t at(int64_t gate) const { return gate * hidden + first; }

  int64_t hidden;
  int64_t first;
  int64_t count;
};

Floats sigmoid(Floats x) { return 1 / (1 + exp(-x)); }
Floats sigmoid_slope(Floats y) { return y * (1 - y); }
Floats tanh_slope(Floats y) { return 1 - y * y; }

Floats hidden_sum(const Cell& x, Units u, int64_t gate) {
  return u.get(x.from_hidden, gate) + u.get(x.hidden_bias, gate);
}

Floats input_sum(const Cell& x, Units u, int64_t gate) {
  return u.get(x.from_input, gate) + u.get(x.input_bias, gate);
}

template <size_t Count>
void save(const Cell& x, Units u, const std::array<Floats, Count>& gates) {
  if (x.gates != nullptr) unroll<Count>([&](auto gate) { u.set(x.gates, gate, gates[gate]); });
}

void lstm(const Cell& x, Units u) {
  std::array<Floats, 4> g;
  unroll<4>([&](auto gate) {
    const Floats sum = input_sum(x, u, gate) + hidden_sum(x, u, gate);
    g[gate] = gate == 2 ? tanh(sum) : sigmoid(sum);
  });
  const Floats cell = g[1] * u.get(x.old_state, 1) + g[0] * g[2];
  u.set(x.state, 0, g[3] * tanh(cell));
  u.set(x.state, 1, cell);
  save(x, u, std::array{g[0], g[1], g[2], g[3], cell});
}

void gru(const Cell& x, Units u) {
  const Floats reset = sigmoid(input_sum(x, u, 0) + hidden_sum(x, u, 0));
  const Floats update = sigmoid(input_sum(x, u, 1) + hidden_sum(x, u, 1));
  const Floats candidate = tanh(input_sum(x, u, 2) + reset * hidden_sum(x, u, 2));
  save(x, u, std::array{reset, update, candidate, hidden_sum(x, u, 2)});
  u.set(x.state, 0, candidate + update * (u.get(x.old_state) - candidate));
}

void lstm_backward(const Cell& x, Units u) {
  const std::array g{u.get(x.gates, 0), u.get(x.gates, 1), u.get(x.gates, 2), u.get(x.gates, 3)};
  const Floats squashed = tanh(u.get(x.gates, 4));
  const Floats to_output = u.get(x.carried);
  const Floats to_cell = u.get(x.carried, 1) + to_output * g[3] * tanh_slope(squashed);
  u.set(x.from_input, 0, to_cell * g[2] * sigmoid_slope(g[0]));
  u.set(x.from_input, 1, to_cell * u.get(x.old_state, 1) * sigmoid_slope(g[1]));
  u.set(x.from_input, 2, to_cell * g[0] * tanh_slope(g[2]));
  u.set(x.from_input, 3, to_output * squashed * sigmoid_slope(g[3]));
  u.set(x.carried, 0, Floats{});
  u.set(x.carried, 1, to_cell * g[1]);
}

void gru_backward(const Cell& x, Units u) {
  const std::array g{u.get(x.gates, 0), u.get(x.gates, 1), u.get(x.gates, 2)};
  const Floats to_output = u.get(x.carried);
  const Floats to_candidate = to_output * (1 - g[1]) * tanh_slope(g[2]);
  const Floats to_reset = to_candidate * u.get(x.gates, 3) * sigmoid_slope(g[0]);
  const Floats to_update = to_output * (u.get(x.old_state) - g[2]) * sigmoid_slope(g[1]);
  for (float* sums : {x.from_input, x.from_hidden}) {
    u.set(sums, 0, to_reset);
    u.set(sums, 1, to_update);
  }
  u.set(x.from_input, 2, to_candidate);
  u.set(x.from_hidden, 2, to_candidate * g[0]);
  u.set(x.carried, 0, to_output * g[1]);
}

template <void (*Formulas)(const Cell&, Units)>
[[gnu::flatten]] void for_all_units(const Cell& given) {
  const Cell cell = given;  // which no store can change
  for (int64_t first = cell.first_unit; first < cell.end_unit; first += kLanes) {
    Formulas(cell, {cell.hidden, first, std::min(kLanes, cell.end_unit - first)});
  }
}

}  // namespace

CellKernels cell_kernels(bool is_lstm) {
  if (is_lstm) return {for_all_units<lstm>, for_all_units<lstm_backward>};
  return {for_all_units<gru>, for_all_units<gru_backward>};
}

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
