// All that does not wait for the last step is one product over the whole sequence.

#include "runtime/cpu/calls/recurrences.h"

#include <algorithm>

#include "runtime/cpu/calls/contraction.h"
#include "runtime/cpu/calls/turns.h"
#include "runtime/cpu/kernels/dispatch.h"
#include "runtime/cpu/kernels/workspace.h"
#include "runtime/graph/recurrence.h"

namespace torch_ort::runtime::cpu {
namespace {

// The rows of an array are all its axes but the last.
Loops rows_of(const Array& x, Stride own, Stride dense, int64_t dense_step) {
  Loops rows(x.rank() - 1);
  for (int64_t axis = x.rank() - 2; axis >= 0; dense_step *= x.sizes[axis--]) {
    rows[axis].size = x.sizes[axis];
    rows[axis].*own = x.strides[axis];
    rows[axis].*dense = dense_step;
  }
  return rows;
}

void copy_in(const Array& x, float* rows, int64_t step) {
  copy_in_parallel(x.data, rows, rows_of(x, &Loop::a, &Loop::c, step),
                   {{x.sizes.back(), x.strides.back(), 0, 1}});
}

void copy_out(const float* rows, int64_t step, const Array& x) {
  copy_in_parallel(rows, x.data, rows_of(x, &Loop::c, &Loop::a, step),
                   {{x.sizes.back(), 1, 0, x.strides.back()}});
}

// sums = x @ weight.T, where `sums` is dense.
void project(const Array& x, const Array& weight, float* sums) {
  const int64_t width = weight.sizes[0];
  contract({x.data,
            weight.data,
            sums,
            {},
            rows_of(x, &Loop::a, &Loop::c, width),
            {{width, 0, weight.strides[0], 1}},
            {{x.sizes.back(), x.strides.back(), weight.strides[1]}}});
}

Array part_of(Array x, int64_t first, int64_t count) {
  x.data += first * x.strides[0];
  x.sizes[0] = count;
  return x;
}

class Layer {
 public:
  Layer(const graph::Node& node, Arrays arrays)
      : x_(graph::RecurrentLayer<Array>::of(node, {arrays.begin(), arrays.end()})),
        steps_(x_.input.sizes[0]),
        batch_(x_.input.sizes[1]),
        hidden_(x_.hidden_weight.sizes[1]),
        width_(x_.hidden_weight.sizes[0]),
        state_width_(x_.state.sizes[1]),
        kernels_(kernels().cells(x_.is_lstm)),
        biases_(2 * width_),
        states_((steps_ + 1) * batch_ * state_width_),
        sums_(steps_ * batch_ * width_) {
    copy_in(x_.state, old_state(step_at(0)), state_width_);
  }

  void forward(const Array& result, const Array& gates) {
    copy_in(x_.input_bias, biases_.data(), 0);
    copy_in(x_.hidden_bias, biases_.data() + width_, 0);
    project(x_.input, x_.input_weight, sums_.data());
    if (gates.data) keep_gates_in(gates);
    const Turns turns(x_.hidden_weight, steps_, batch_, /*is_backward=*/false);
    const Workspace from_hidden(batch_ * width_);
    turns.run(steps_, [&](int64_t turn, Share share) {
      const int64_t step = step_at(turn);
      turns.multiply(turn, share, {old_state(step), state_width_}, {from_hidden.data(), width_});
      advance(step, share, from_hidden.data());
    });
    if (dense_gates_) copy_out(gates_, gates_width(), gates);
    copy_out(state(0), state_width_, part_of(result, 0, steps_));
    if (!x_.is_lstm) return;
    copy_out(state(step_at(steps_ - 1)) + hidden_, state_width_, part_of(result, steps_, 1));
  }

  void backward(const Array& gates, const Array& outputs, const Array& grad, Arrays results) {
    keep_gates_in(gates);
    if (dense_gates_) copy_in(gates, gates_, gates_width());
    copy_in(part_of(outputs, 0, steps_), state(0), state_width_);
    const Array old{old_state(0), {steps_ * batch_, hidden_}, {state_width_, 1}};
    // An LSTM's two sums have the same gradient.
    const Workspace of_hidden(x_.is_lstm ? 1 : steps_ * batch_ * width_);
    float* to_hidden = x_.is_lstm ? sums_.data() : of_hidden.data();

    const Workspace carried(batch_ * state_width_);
    std::fill_n(carried.data(), batch_ * state_width_, 0.0F);
    if (x_.is_lstm) copy_in(part_of(grad, steps_, 1), carried.data() + hidden_, state_width_);
    const Workspace to_outputs(steps_ * batch_ * hidden_);
    copy_in(part_of(grad, 0, steps_), to_outputs.data(), hidden_);
    const Turns turns(x_.hidden_weight, steps_, batch_, /*is_backward=*/true);
    if (x_.is_lstm) turns.run(1, [&](int64_t /*turn*/, Share share) { restore_cells(share); });
    // A turn does the previous turn's product, since that needs the gradients of all units.
    turns.run(steps_ + 1, [&](int64_t turn, Share share) {
      if (turn > 0) {
        turns.multiply(turn, share, {carried.data(), state_width_},
                       Matrix{to_hidden, width_}.from_row(step_at(steps_ - turn) * batch_));
      }
      if (turn == steps_) return;
      const int64_t step = step_at(steps_ - 1 - turn);
      retreat(step, share, to_hidden + step * batch_ * width_, to_outputs.data(), carried.data());
    });

    if (const Array& input = results[0]; input.data) {
      const Numbers& steps = x_.input_weight.strides;
      contract({sums_.data(),
                x_.input_weight.data,
                input.data,
                {},
                rows_of(input, &Loop::c, &Loop::a, width_),
                {{input.sizes[2], 0, steps[1], input.strides[2]}},
                {{width_, 1, steps[0]}}});
    }
    if (results[1].data) copy_out(carried.data(), state_width_, results[1]);
    sum_outer(sums_.data(), x_.input, results[2]);
    sum_outer(to_hidden, old, results[3]);
    sum_rows(sums_.data(), results[4]);
    sum_rows(to_hidden, results[5]);
  }

 private:
  using Share = Turns::Share;

  int64_t step_at(int64_t turn) const { return x_.is_reversed ? steps_ - 1 - turn : turn; }

  // The first state lies before the first step or after the last, so both kinds are evenly spaced.
  float* state(int64_t step) const {
    return states_.data() + (step + (x_.is_reversed ? 0 : 1)) * batch_ * state_width_;
  }
  float* old_state(int64_t step) const { return state(step + (x_.is_reversed ? 1 : -1)); }

  int64_t gates_width() const { return width_ + hidden_; }
  float* gates_at(int64_t step, int64_t sample) const {
    return gates_ == nullptr ? nullptr : gates_ + (step * batch_ + sample) * gates_width();
  }

  void keep_gates_in(const Array& gates) {
    const Loops rows = merged(rows_of(gates, &Loop::a, &Loop::c, gates_width()));
    const bool is_dense = gates.strides[2] == 1 && rows.size() == 1 && rows[0].a == rows[0].c;
    gates_ = is_dense ? gates.data.floats()
                      : dense_gates_.emplace(steps_ * batch_ * gates_width()).data();
  }

  bool is_active(int64_t step, int64_t sample) const {
    if (!x_.active) return true;
    const Numbers& strides = x_.active->strides;
    return static_cast<const bool*>(
        x_.active->data.address)[step * strides[0] + sample * strides[1]];
  }

  // Calls `action` with where each of the share's runs of units starts, in a row of this width.
  template <class Action>
  void for_each_run(int64_t width, Share share, const Action& action) const {
    for (int64_t first = share.units.first; first < width; first += hidden_) action(first);
  }

  Cell cell_at(int64_t step, int64_t sample, Range units, float* from_hidden) const {
    return {.hidden = hidden_,
            .first_unit = units.first,
            .end_unit = units.first + units.count,
            .input_bias = biases_.data(),
            .hidden_bias = biases_.data() + width_,
            .from_input = sums_.data() + (step * batch_ + sample) * width_,
            .from_hidden = from_hidden + sample * width_,
            .gates = gates_at(step, sample),
            .old_state = old_state(step) + sample * state_width_,
            .state = state(step) + sample * state_width_};
  }

  void advance(int64_t step, Share share, float* from_hidden) const {
    const auto [samples, units] = share;
    for (int64_t sample = samples.first; sample < samples.first + samples.count; ++sample) {
      const Cell cell = cell_at(step, sample, units, from_hidden);
      if (is_active(step, sample)) {
        kernels_.forward(cell);
        continue;
      }
      for_each_run(state_width_, share, [&](int64_t first) {
        std::copy_n(cell.old_state + first, share.units.count, cell.state + first);
      });
      if (gates_ == nullptr) continue;
      for_each_run(gates_width(), share, [&](int64_t first) {
        std::fill_n(cell.gates + first, share.units.count, 0.0F);
      });
    }
  }

  // An LSTM's cells are among its gates, but for steps that are not active.
  void restore_cells(Share share) const {
    const auto [samples, units] = share;
    for (int64_t turn = 0; turn < steps_; ++turn) {
      const int64_t step = step_at(turn);
      for (int64_t sample = samples.first; sample < samples.first + samples.count; ++sample) {
        const int64_t place = sample * state_width_ + hidden_;
        const float* cell =
            is_active(step, sample) ? gates_at(step, sample) + width_ : old_state(step) + place;
        std::copy_n(cell + units.first, units.count, state(step) + place + units.first);
      }
    }
  }

  void retreat(int64_t step, Share share, float* from_hidden, const float* to_outputs,
               float* carried) const {
    const auto [samples, units] = share;
    for (int64_t sample = samples.first; sample < samples.first + samples.count; ++sample) {
      Cell cell = cell_at(step, sample, units, from_hidden);
      cell.carried = carried + sample * state_width_;
      const float* to_output = to_outputs + (step * batch_ + sample) * hidden_;
      kernels().matrices.add(cell.carried + units.first, to_output + units.first, units.count);
      if (is_active(step, sample)) {
        kernels_.backward(cell);
        continue;
      }
      for_each_run(width_, share, [&](int64_t first) {
        for (float* sums : {cell.from_input, cell.from_hidden}) {
          std::fill_n(sums + first, share.units.count, 0.0F);
        }
      });
    }
  }

  void sum_outer(const float* to_sums, const Array& x, const Array& result) const {
    if (!result.data) return;
    contract({to_sums,
              x.data,
              result.data,
              {},
              {{width_, 1, 0, result.strides[0]}},
              {{x.sizes.back(), 0, x.strides.back(), result.strides[1]}},
              rows_of(x, &Loop::b, &Loop::a, width_)});
  }

  void sum_rows(const float* to_sums, const Array& result) const {
    if (!result.data) return;
    const float one = 1;
    contract({&one,
              to_sums,
              result.data,
              {},
              {},
              {{width_, 0, 1, result.strides[0]}},
              {{steps_ * batch_, 0, width_}}});
  }

  graph::RecurrentLayer<Array> x_;
  int64_t steps_;
  int64_t batch_;
  int64_t hidden_;
  int64_t width_;  // of all the gates
  int64_t state_width_;
  CellKernels kernels_;
  Workspace biases_;
  Workspace states_;
  Workspace sums_;  // the products with the input, or their gradients
  float* gates_ = nullptr;
  std::optional<Workspace> dense_gates_;
};

}  // namespace

void recur(const graph::Node& node, Arrays arrays) {
  Layer(node, arrays).forward(arrays[arrays.size() - 2], arrays.back());
}

void recur_backward(const graph::Node& node, Arrays arrays) {
  const Arrays given = arrays.first(node.inputs.size()).last(3);
  Layer(node, arrays).backward(given[0], given[1], given[2], arrays.subspan(node.inputs.size()));
}

}  // namespace torch_ort::runtime::cpu
