// nn.LSTM and nn.GRU, with one op for each layer and direction, so that the length of a sequence is
// a size like any other. What that op does not cover is left to PyTorch's loop over cells.

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/gru_native.h>
#include <ATen/ops/lstm_native.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <algorithm>

#include "backend/device/device.h"
#include "backend/on_claim.h"
#include "runtime/library/recurrence.h"

namespace torch_ort::backend {
namespace {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using OptionalTensor = std::optional<Tensor>;
using Gradients = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>;

// These three are what TORCH_ORT_CHECK compares the ops with.
Tensor plain_states(const Tensor& input, const Tensor& state, const Tensor& w_ih,
                    const Tensor& w_hh, const Tensor& b_ih, const Tensor& b_hh,
                    const OptionalTensor& active, bool is_lstm, bool reverse) {
  return runtime::library::recurrent_states(
      {input, state, w_ih, w_hh, b_ih, b_hh, active, is_lstm, reverse});
}

std::tuple<Tensor, Tensor> plain_states_and_gates(const Tensor& input, const Tensor& state,
                                                  const Tensor& w_ih, const Tensor& w_hh,
                                                  const Tensor& b_ih, const Tensor& b_hh,
                                                  const OptionalTensor& active, bool is_lstm,
                                                  bool reverse) {
  const runtime::library::RecurrentLayer layer{input, state,  w_ih,    w_hh,   b_ih,
                                               b_hh,  active, is_lstm, reverse};
  const Tensor states = runtime::library::recurrent_states(layer);
  return {states, runtime::library::recurrent_gates(layer, states)};
}

Gradients plain_gradients(const Tensor& input, const Tensor& state, const Tensor& w_ih,
                          const Tensor& w_hh, const Tensor& b_ih, const Tensor& b_hh,
                          const OptionalTensor& active, bool is_lstm, bool reverse,
                          const OptionalTensor& /*gates*/, const Tensor& states,
                          const Tensor& grad) {
  const Tensors x = runtime::library::recurrent_gradients(
      {input, state, w_ih, w_hh, b_ih, b_hh, active, is_lstm, reverse}, states, grad);
  return {x[0], x[1], x[2], x[3], x[4], x[5]};
}

template <class Signature>
c10::TypedOperatorHandle<Signature> own_op(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

template <class Handle, class Tuple>
auto call(const Handle& op, const Tuple& arguments) {
  return std::apply([&](const auto&... each) { return op.call(each...); }, arguments);
}

struct Recurrence : torch::autograd::Function<Recurrence> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& input,
                        const Tensor& state, const Tensor& w_ih, const Tensor& w_hh,
                        const Tensor& b_ih, const Tensor& b_hh, const OptionalTensor& active,
                        bool is_lstm, bool reverse, bool saves_gates) {
    static const auto op = own_op<decltype(plain_states)>("torch_ort::recurrence");
    static const auto op_with_gates =
        own_op<decltype(plain_states_and_gates)>("torch_ort::recurrence_with_gates");
    const auto arguments = std::tie(input, state, w_ih, w_hh, b_ih, b_hh, active, is_lstm, reverse);
    Tensor states;
    Tensor gates;
    // A dispatch mode, such as a FLOP counter, is shown ops that it knows.
    if (c10::impl::dispatch_mode_enabled()) {
      states = std::apply(plain_states, arguments);
      // A checkpoint must save the same tensors with the mode and without.
      const c10::impl::ExcludeDispatchKeyGuard unseen(c10::python_ks);
      if (saves_gates) gates = std::get<1>(call(op_with_gates, arguments));
    } else if (saves_gates) {
      std::tie(states, gates) = call(op_with_gates, arguments);
    } else {
      states = call(op, arguments);
    }
    context->save_for_backward(
        {input, state, w_ih, w_hh, b_ih, b_hh, active.value_or(Tensor()), gates, states});
    context->saved_data["is_lstm"] = is_lstm;
    context->saved_data["reverse"] = reverse;
    return states;
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& grads) {
    static const auto op = own_op<decltype(plain_gradients)>("torch_ort::recurrence_backward");
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const Tensors x = context->get_saved_variables();
    const auto given = [](const Tensor& y) {
      return y.defined() ? OptionalTensor(y) : std::nullopt;
    };
    const auto arguments = std::tuple(
        x[0], x[1], x[2], x[3], x[4], x[5], given(x[6]), context->saved_data["is_lstm"].toBool(),
        context->saved_data["reverse"].toBool(), given(x[7]), x[8], grads[0]);
    // The op can neither be differentiated again nor take a batch of gradients.
    const bool needs_plain_ops = at::GradMode::is_enabled() || at::isTensorSubclassLike(grads[0]);
    const Gradients results =
        needs_plain_ops ? std::apply(plain_gradients, arguments) : call(op, arguments);
    return std::apply([](const auto&... each) { return Tensors{each..., {}, {}, {}, {}}; },
                      results);
  }
};

// A checkpoint must take the same way again, so this ignores the dispatch modes of the moment.
bool is_wrapped(const Tensor& x) { return x.key_set().has_any(at::kTensorSubclassLike); }

// The arguments that all forms of lstm() and gru() have.
struct Network {
  bool is_covered(const Tensor& input, int64_t batch) const;
  // The output, and then the last value of each state.
  Tensors run(Tensor x, const OptionalTensor& active) const;

  bool is_lstm() const { return states.size() == 2; }
  int64_t directions() const { return is_bidirectional ? 2 : 1; }
  int64_t weights_per_direction() const { return has_biases ? 4 : 2; }

  Tensors states;
  at::TensorList weights;
  bool has_biases;
  int64_t layers;
  double dropout;
  bool is_training;
  bool is_bidirectional;
};

// PyTorch's own code also raises the errors, so this is false for sizes that do not fit.
bool Network::is_covered(const Tensor& input, int64_t batch) const {
  const auto is_plain = [&](const Tensor& x) {
    return !is_wrapped(x) && !x._fw_grad(0).defined() && x.device() == input.device() &&
           x.is_floating_point() && x.numel() != 0 &&
           (x.dtype() == input.dtype() || at::autocast::is_autocast_enabled(kOrt));
  };
  if (!input.is_privateuseone() || !is_plain(input) || !std::ranges::all_of(states, is_plain) ||
      !std::ranges::all_of(weights, is_plain) ||
      !tape_of(input).engine().traits().runs_recurrences ||
      std::ssize(weights) != layers * directions() * weights_per_direction() ||
      states[0].dim() != 3) {
    return false;
  }
  const int64_t hidden = states[0].size(2);
  const int64_t gates = hidden * (is_lstm() ? 4 : 3);
  for (int64_t i = 0; i < std::ssize(weights); ++i) {
    const bool is_first_layer = i < directions() * weights_per_direction();
    at::DimVector sizes{gates};
    if (i % weights_per_direction() == 0)
      sizes.push_back(is_first_layer ? input.size(-1) : directions() * hidden);
    if (i % weights_per_direction() == 1) sizes.push_back(hidden);
    if (weights[i].sizes() != sizes) return false;
  }
  const at::DimVector state_sizes{layers * directions(), batch, hidden};
  return std::ranges::all_of(states, [&](const Tensor& x) { return x.sizes() == state_sizes; });
}

// Half types are computed in float32, since a state would gather their rounding errors.
Tensors Network::run(Tensor x, const OptionalTensor& active) const {
  const bool is_cast = at::autocast::is_autocast_enabled(kOrt) && x.scalar_type() != at::kDouble;
  const at::ScalarType dtype = is_cast ? at::autocast::get_autocast_dtype(kOrt) : x.scalar_type();
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto wide = [&](const Tensor& tensor) {
    return tensor.to(at::promote_types(dtype, at::kFloat));
  };
  const Tensor initial = wide(is_lstm() ? at::cat(states, 2) : states[0]);
  const int64_t hidden = states[0].size(2);
  const bool saves_gates = at::GradMode::is_enabled() && initial.scalar_type() == at::kFloat &&
                           tape_of(x).engine().traits().saves_gates;
  Tensors last;
  for (int64_t layer = 0; layer < layers; ++layer) {
    x = wide(layer == 0 || dropout == 0 ? x : at::dropout(x, dropout, is_training));
    Tensors outputs;
    for (int64_t direction = 0; direction < directions(); ++direction) {
      const int64_t index = layer * directions() + direction;
      const at::TensorList own = weights.slice(index * weights_per_direction());
      const auto bias = [&](size_t place) {
        return has_biases ? wide(own[place]) : x.new_zeros({own[0].size(0)});
      };
      const Tensor all = Recurrence::apply(x, initial[index], wide(own[0]), wide(own[1]), bias(2),
                                           bias(3), active, is_lstm(), direction == 1, saves_gates);
      outputs.push_back(all.narrow(0, 0, x.size(0)));
      const Tensor output = outputs.back()[direction == 1 ? 0 : -1];
      last.push_back(is_lstm() ? at::cat({output, all[-1]}, 1) : output);
    }
    x = at::cat(outputs, 2);
  }
  Tensors results{x.to(dtype)};
  for (const Tensor& state : at::stack(last).split(hidden, 2)) {
    results.push_back(state.to(dtype, false, /*copy=*/true, at::MemoryFormat::Contiguous));
  }
  return results;
}

// These two return nothing for a call that is not covered.
Tensors run_padded(const Network& network, const Tensor& input, bool batch_first) {
  if (input.dim() != 3 || !network.is_covered(input, input.size(batch_first ? 0 : 1))) return {};
  Tensors results = network.run(batch_first ? input.transpose(0, 1) : input, std::nullopt);
  if (batch_first) results[0] = results[0].transpose(0, 1);
  return results;
}

Tensors run_packed(const Network& network, const Tensor& data, const Tensor& batch_sizes) {
  const bool are_sizes = batch_sizes.is_cpu() && batch_sizes.dim() == 1 &&
                         batch_sizes.numel() != 0 && batch_sizes.scalar_type() == at::kLong &&
                         !is_wrapped(batch_sizes);
  if (!are_sizes || data.dim() != 2 || !network.is_covered(data, batch_sizes[0].item<int64_t>()))
    return {};
  const Tensor active =
      at::arange(network.states[0].size(1), batch_sizes.options()).lt(batch_sizes.unsqueeze(1));
  const Tensor places = active.flatten().nonzero().flatten().to(data.device());
  if (places.size(0) != data.size(0)) return {};
  const Tensor padded = data.new_zeros({active.numel(), data.size(1)}).index_copy(0, places, data);
  Tensors results =
      network.run(padded.unflatten(0, active.sizes()), active.unsqueeze(2).to(data.device()));
  results[0] = results[0].flatten(0, 1).index_select(0, places);
  return results;
}

std::tuple<Tensor, Tensor, Tensor> lstm(const Tensor& input, at::TensorList states,
                                        at::TensorList weights, bool has_biases, int64_t layers,
                                        double dropout, bool train, bool bidirectional,
                                        bool batch_first) {
  const Network network{states.vec(), weights, has_biases, layers, dropout, train, bidirectional};
  const Tensors x = network.is_lstm() ? run_padded(network, input, batch_first) : Tensors();
  if (!x.empty()) return {x[0], x[1], x[2]};
  return at::native::lstm(input, states, weights, has_biases, layers, dropout, train, bidirectional,
                          batch_first);
}

std::tuple<Tensor, Tensor, Tensor> packed_lstm(const Tensor& data, const Tensor& batch_sizes,
                                               at::TensorList states, at::TensorList weights,
                                               bool has_biases, int64_t layers, double dropout,
                                               bool train, bool bidirectional) {
  const Network network{states.vec(), weights, has_biases, layers, dropout, train, bidirectional};
  const Tensors x = network.is_lstm() ? run_packed(network, data, batch_sizes) : Tensors();
  if (!x.empty()) return {x[0], x[1], x[2]};
  return at::native::lstm(data, batch_sizes, states, weights, has_biases, layers, dropout, train,
                          bidirectional);
}

std::tuple<Tensor, Tensor> gru(const Tensor& input, const Tensor& state, at::TensorList weights,
                               bool has_biases, int64_t layers, double dropout, bool train,
                               bool bidirectional, bool batch_first) {
  const Tensors x = run_padded(
      {{state}, weights, has_biases, layers, dropout, train, bidirectional}, input, batch_first);
  if (!x.empty()) return {x[0], x[1]};
  return at::native::gru(input, state, weights, has_biases, layers, dropout, train, bidirectional,
                         batch_first);
}

std::tuple<Tensor, Tensor> packed_gru(const Tensor& data, const Tensor& batch_sizes,
                                      const Tensor& state, at::TensorList weights, bool has_biases,
                                      int64_t layers, double dropout, bool train,
                                      bool bidirectional) {
  const Tensors x = run_packed(
      {{state}, weights, has_biases, layers, dropout, train, bidirectional}, data, batch_sizes);
  if (!x.empty()) return {x[0], x[1]};
  return at::native::gru(data, batch_sizes, state, weights, has_biases, layers, dropout, train,
                         bidirectional);
}

void add_networks(torch::Library& library) {
  library.impl("lstm.input", lstm);
  library.impl("lstm.data", packed_lstm);
  library.impl("gru.input", gru);
  library.impl("gru.data", packed_gru);
}

IMPL_ON_CLAIM(aten, AutogradPrivateUse1, m) { add_networks(m); }
IMPL_ON_CLAIM(aten, PrivateUse1, m) { add_networks(m); }  // for inference mode

TORCH_LIBRARY_IMPL(torch_ort, CompositeExplicitAutograd, m) {
  m.impl("recurrence", plain_states);
  m.impl("recurrence_with_gates", plain_states_and_gates);
  m.impl("recurrence_backward", plain_gradients);
}

}  // namespace
}  // namespace torch_ort::backend
