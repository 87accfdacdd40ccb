// LSTM and GRU layers on cuDNN.

#include <ATen/ops/_cudnn_rnn.h>
#include <ATen/ops/_cudnn_rnn_backward.h>
#include <ATen/ops/_cudnn_rnn_flatten_weight.h>
#include <ATen/ops/cat.h>

#include "runtime/library/family.h"
#include "runtime/library/recurrence.h"

namespace torch_ort::runtime::library {
namespace {

using at::Tensor;

// The values of cudnnRNNMode_t.
constexpr int64_t kLstm = 2;
constexpr int64_t kGru = 3;

// One layer in one direction, which is forward: a reversed one has its steps flipped.
class CudnnLayer {
 public:
  explicit CudnnLayer(const RecurrentLayer& layer)
      : layer_(layer),
        mode_(layer.is_lstm ? kLstm : kGru),
        hidden_(layer.hidden_weight.size(1)),
        input_(in_order(layer.input)),
        first_output_(state_from(0)),
        first_cell_(layer.is_lstm ? std::optional(state_from(hidden_)) : std::nullopt),
        weights_{layer.input_weight.alias(), layer.hidden_weight.alias(), layer.input_bias.alias(),
                 layer.hidden_bias.alias()},
        // This copies them into one buffer, and turns the aliases into views of that.
        buffer_(at::_cudnn_rnn_flatten_weight(weights_, std::ssize(weights_), input_.size(2), mode_,
                                              hidden_, /*proj_size=*/0, /*num_layers=*/1,
                                              /*batch_first=*/false, /*bidirectional=*/false)) {}

  Tensor states() const {
    const auto [outputs, last_output, last_cell, reserve, buffer] = forward(/*train=*/false);
    return layer_.is_lstm ? at::cat({in_order(outputs), last_cell}) : in_order(outputs);
  }

  // The forward pass runs again, since a graph cannot hold what cuDNN saves.
  Tensors gradients(const Tensor& grad) const {
    const auto [outputs, last_output, last_cell, reserve, buffer] = forward(/*train=*/true);
    const int64_t steps = input_.size(0);
    const auto to_cell =
        layer_.is_lstm ? std::optional(grad.narrow(0, steps, 1).contiguous()) : std::nullopt;
    const auto [input, first_output, first_cell, weights] = at::_cudnn_rnn_backward(
        input_, weights_, std::ssize(weights_), buffer_, first_output_, first_cell_, outputs,
        in_order(grad.narrow(0, 0, steps)), std::nullopt, to_cell, mode_, hidden_, /*proj_size=*/0,
        /*num_layers=*/1, /*batch_first=*/false, /*dropout=*/0, /*train=*/true,
        /*bidirectional=*/false, {}, std::nullopt, reserve, {true, true, layer_.is_lstm, true});
    const Tensor state = layer_.is_lstm ? at::cat({first_output, first_cell}, 2) : first_output;
    return {in_order(input), state[0], weights[0], weights[1], weights[2], weights[3]};
  }

 private:
  Tensor in_order(const Tensor& steps) const {
    return (layer_.is_reversed ? steps.flip(0) : steps).contiguous();
  }

  Tensor state_from(int64_t column) const {
    return layer_.state.narrow(1, column, hidden_).unsqueeze(0).contiguous();
  }

  std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> forward(bool train) const {
    return at::_cudnn_rnn(input_, weights_, std::ssize(weights_), buffer_, first_output_,
                          first_cell_, mode_, hidden_, /*proj_size=*/0, /*num_layers=*/1,
                          /*batch_first=*/false, /*dropout=*/0, train, /*bidirectional=*/false, {},
                          std::nullopt);
  }

  const RecurrentLayer& layer_;
  int64_t mode_;
  int64_t hidden_;
  Tensor input_;
  Tensor first_output_;
  std::optional<Tensor> first_cell_;
  Tensors weights_;
  Tensor buffer_;
};

}  // namespace

Tensor cudnn_states(const RecurrentLayer& layer) { return CudnnLayer(layer).states(); }

Tensors cudnn_gradients(const RecurrentLayer& layer, const Tensor& grad) {
  return CudnnLayer(layer).gradients(grad);
}

}  // namespace torch_ort::runtime::library
