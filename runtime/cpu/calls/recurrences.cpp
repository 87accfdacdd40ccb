// All that does not wait for the last step is one product over the whole sequence. In the loop,
// each thread keeps to its own samples if there are enough, so that threads never meet.

#include "runtime/cpu/calls/recurrences.h"

#include <algorithm>

#include "runtime/cpu/calls/contraction.h"
#include "runtime/cpu/calls/panels.h"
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
        gates_(steps_ * batch_ * width_) {
    copy_in(x_.input_bias, biases_.data(), 0);
    copy_in(x_.hidden_bias, biases_.data() + width_, 0);
    copy_in(x_.state, old_state(step_at(0)), state_width_);
    project(x_.input, x_.input_weight, gates_.data());
  }

  void forward(const Array& result) {
    const Numbers& strides = x_.hidden_weight.strides;
    const Workspace packed(Panels::floats_for(hidden_, width_));
    const Panels weight(packed.data(), hidden_, width_);
    weight.fill({x_.hidden_weight.data, strides[1], strides[0]});
    const Workspace from_hidden(batch_ * width_);
    for_samples([&](int64_t begin, int64_t end) {
      for (int64_t turn = 0; turn < steps_; ++turn) {
        const int64_t step = step_at(turn);
        weight.multiply_together({Matrix{old_state(step), state_width_}.from_row(begin),
                                  Matrix{from_hidden.data(), width_}.from_row(begin), end - begin});
        advance(step, begin, end, from_hidden.data());
      }
    });
    copy_out(state(0), state_width_, part_of(result, 0, steps_));
    if (!x_.is_lstm) return;
    copy_out(state(step_at(steps_ - 1)) + hidden_, state_width_, part_of(result, steps_, 1));
  }

  // The outputs are known, so the gates can be computed again for all steps at once.
  void backward(const Array& outputs, const Array& grad, Arrays results) {
    copy_in(part_of(outputs, 0, steps_), state(0), state_width_);
    const Array old{old_state(0), {steps_ * batch_, hidden_}, {state_width_, 1}};
    const Numbers& strides = x_.hidden_weight.strides;
    const Workspace from_hidden(steps_ * batch_ * width_);
    project(old, x_.hidden_weight, from_hidden.data());
    // An LSTM's two sums have the same gradient.
    const float* to_hidden = x_.is_lstm ? gates_.data() : from_hidden.data();

    const Workspace carried(batch_ * state_width_);
    std::fill_n(carried.data(), batch_ * state_width_, 0.0F);
    if (x_.is_lstm) copy_in(part_of(grad, steps_, 1), carried.data() + hidden_, state_width_);
    const Workspace to_outputs(steps_ * batch_ * hidden_);
    copy_in(part_of(grad, 0, steps_), to_outputs.data(), hidden_);
    const Workspace packed(Panels::floats_for(width_, hidden_));
    const Panels weight(packed.data(), width_, hidden_);
    weight.fill({x_.hidden_weight.data, strides[0], strides[1]});
    for_samples([&](int64_t begin, int64_t end) {
      for (int64_t turn = 0; turn < steps_; ++turn) {
        advance(step_at(turn), begin, end, from_hidden.data() + step_at(turn) * batch_ * width_);
      }
      for (int64_t turn = steps_ - 1; turn >= 0; --turn) {
        const int64_t first = step_at(turn) * batch_;
        carry(to_outputs.data() + first * hidden_, carried.data(), begin, end);
        retreat(step_at(turn), begin, end, from_hidden.data() + first * width_, carried.data());
        weight.multiply_together({Matrix{to_hidden, width_}.from_row(first + begin),
                                  Matrix{carried.data(), state_width_}.from_row(begin), end - begin,
                                  /*adds=*/true});
      }
    });

    if (const Array& input = results[0]; input.data) {
      const Numbers& steps = x_.input_weight.strides;
      contract({gates_.data(),
                x_.input_weight.data,
                input.data,
                {},
                rows_of(input, &Loop::c, &Loop::a, width_),
                {{input.sizes[2], 0, steps[1], input.strides[2]}},
                {{width_, 1, steps[0]}}});
    }
    if (results[1].data) copy_out(carried.data(), state_width_, results[1]);
    sum_outer(gates_.data(), x_.input, results[2]);
    sum_outer(to_hidden, old, results[3]);
    sum_rows(gates_.data(), results[4]);
    sum_rows(to_hidden, results[5]);
  }

 private:
  int64_t step_at(int64_t turn) const { return x_.is_reversed ? steps_ - 1 - turn : turn; }

  // The first state lies before the first step or after the last, so both kinds are evenly spaced.
  float* state(int64_t step) const {
    return states_.data() + (step + (x_.is_reversed ? 0 : 1)) * batch_ * state_width_;
  }
  float* old_state(int64_t step) const { return state(step + (x_.is_reversed ? 1 : -1)); }

  bool is_active(int64_t step, int64_t sample) const {
    if (!x_.active) return true;
    const Numbers& strides = x_.active->strides;
    return static_cast<const bool*>(
        x_.active->data.address)[step * strides[0] + sample * strides[1]];
  }

  void for_samples(c10::function_ref<void(int64_t, int64_t)> work) const {
    const int64_t threads = threads_for(steps_ * batch_ * width_ * hidden_ / 16);
    share_out(batch_, batch_ >= 4 * threads ? threads : 1, work);
  }

  Cell cell_at(int64_t step, int64_t sample, float* from_hidden) const {
    return {.hidden = hidden_,
            .input_bias = biases_.data(),
            .hidden_bias = biases_.data() + width_,
            .gates = gates_.data() + (step * batch_ + sample) * width_,
            .from_hidden = from_hidden + sample * width_,
            .old_state = old_state(step) + sample * state_width_,
            .state = state(step) + sample * state_width_};
  }

  void advance(int64_t step, int64_t begin, int64_t end, float* from_hidden) const {
    for (int64_t sample = begin; sample < end; ++sample) {
      const Cell cell = cell_at(step, sample, from_hidden);
      if (is_active(step, sample)) {
        kernels_.forward(cell);
      } else {
        std::copy_n(cell.old_state, state_width_, cell.state);
      }
    }
  }

  void retreat(int64_t step, int64_t begin, int64_t end, float* from_hidden, float* carried) const {
    for (int64_t sample = begin; sample < end; ++sample) {
      Cell cell = cell_at(step, sample, from_hidden);
      cell.carried = carried + sample * state_width_;
      if (is_active(step, sample)) {
        kernels_.backward(cell);
      } else {
        for (float* sums : {cell.gates, cell.from_hidden}) std::fill_n(sums, width_, 0.0F);
      }
    }
  }

  void carry(const float* to_outputs, float* carried, int64_t begin, int64_t end) const {
    for (int64_t sample = begin; sample < end; ++sample) {
      kernels().matrices.add(carried + sample * state_width_, to_outputs + sample * hidden_,
                             hidden_);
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
  Workspace gates_;
};

}  // namespace

void recur(const graph::Node& node, Arrays arrays) { Layer(node, arrays).forward(arrays.back()); }

void recur_backward(const graph::Node& node, Arrays arrays) {
  const size_t operands = node.inputs.size();
  Layer(node, arrays)
      .backward(arrays[operands - 2], arrays[operands - 1], arrays.subspan(operands));
}

}  // namespace torch_ort::runtime::cpu
