#include "runtime/graph/functions.h"

#include <algorithm>
#include <map>
#include <numbers>

#include "runtime/graph/aten_call.h"
#include "runtime/graph/attention.h"
#include "runtime/graph/bags.h"
#include "runtime/graph/ops.h"
#include "runtime/graph/pooling.h"
#include "runtime/graph/products.h"
#include "runtime/graph/quantized.h"
#include "runtime/graph/recurrence.h"
#include "runtime/graph/rewrite.h"
#include "runtime/graph/strided.h"

namespace torch_ort::graph {
namespace {

Value softmax_body(const Node& node, Value x) {
  const Ints axes{node.attribute<int64_t>("axis")};
  const Value shifted = x - reduce(Op::ReduceMax, x, axes);
  const Value powers = exp(shifted);
  const Value total = sum(powers, axes);
  return node.op == Op::Softmax ? powers / total : shifted - log(total);
}

Value layer_norm_body(const Node& node, const Values& inputs) {
  const Value x = inputs[0];
  const auto [mean, variance] = moments(x, axis_range(node.attribute<int64_t>("axis"), x.rank()));
  const Value rstd = 1 / sqrt(variance + node.attribute<double>("epsilon"));
  const Value scaled = (x - mean) * rstd * inputs[1];
  return inputs.size() > 2 ? scaled + inputs[2] : scaled;
}

Value batch_norm_body(const Node& node, const Values& inputs) {
  const auto channels = [&](size_t index) {
    return along_axis(inputs[index], 1, inputs[0].rank());
  };
  const Value scale = channels(1) / sqrt(channels(4) + node.attribute<double>("epsilon"));
  return (inputs[0] - channels(3)) * scale + channels(2);
}

Value gelu_body(const Node& node, Value x) {
  using std::numbers::inv_sqrtpi;
  using std::numbers::sqrt2;
  if (node.attribute<std::string>("approximate") == "none") {
    return 0.5 * x * (1 + erf(x * (1 / sqrt2)));
  }
  return 0.5 * x * (1 + tanh(sqrt2 * inv_sqrtpi * (x + 0.044715 * x * x * x)));
}

Value strided_write_body(const Node& node, Value memory, Value update) {
  Builder& g = memory.builder();
  const Value positions = strided_positions(g, update.shape(), node.sizes[0], node.sizes[1][0]);
  return reshape(scatter(flatten(memory), flatten(positions), flatten(update), 0), node.type.shape);
}

// Philox4x32-10, in int64 arithmetic. The counter is (element / 4, offset), and the key is the
// seed.
Value philox_body(const Node& node, Value seed, Value offset) {
  constexpr int64_t kWord = int64_t{1} << 32;
  const auto halves = [](Value x) {
    const Value low = x & (kWord - 1);
    return std::pair(low, (x - low) / kWord & (kWord - 1));
  };
  const Dim count = product(node.type.shape);
  const Dim blocks = (count + 3) / 4;
  auto [c0, c1] = halves(unsqueeze(iota(seed.builder(), blocks), 1));
  auto [c2, c3] = halves(offset);
  const auto [k0, k1] = halves(seed);
  for (int64_t round = 0; round < 10; ++round) {
    const auto [low0, high0] = halves(c0 * 0xD2511F53);
    const auto [low2, high2] = halves(c2 * 0xCD9E8D57);
    c0 = high2 ^ c1 ^ ((k0 + round * 0x9E3779B9) & (kWord - 1));
    c1 = low2;
    c2 = high0 ^ c3 ^ ((k1 + round * 0xBB67AE85) & (kWord - 1));
    c3 = low0;
  }
  const Value words = narrow(flatten(concat({c0, c1, c2, c3}, 1)), 0, 0, count);
  return reshape(cast(words & (kWord - 256), DType::Float32) * (1.0 / kWord), node.type.shape);
}

// The leading part of `x` in the shape of the node's result, after `skipped` along each spatial
// axis.
Value crop(const Node& node, Value x, const Ints& skipped) {
  Shape starts{0, 0};
  starts.insert(starts.end(), skipped.begin(), skipped.begin() + x.rank() - 2);
  return slice(x, starts, node.type.shape, Shape(x.rank(), 1));
}

// It spreads the gradient as far as any input size could need, so no attribute depends on sizes.
Value conv_grad_input_body(const Node& node, Value grad, Value weight) {
  const Ints& strides = node.attribute<Ints>("strides");
  const Ints& dilations = node.attribute<Ints>("dilations");
  Shape shape{node.type.shape[0], node.type.shape[1]};
  Ints extra;
  for (int64_t axis = 0; axis < std::ssize(strides); ++axis) {
    extra.push_back(strides[axis] - 1);
    shape.push_back((grad.size(axis + 2) - 1) * strides[axis] +
                    (weight.size(axis + 2) - 1) * dilations[axis] + 1 + extra.back());
  }
  const Attributes attributes{{"strides", strides},
                              {"dilations", dilations},
                              {"output_padding", extra},
                              {"group", node.attribute<int64_t>("group")}};
  const Value spread =
      grad.builder().add(Op::ConvTranspose, {grad, weight}, {grad.dtype(), shape}, attributes);
  return crop(node, spread, node.attribute<Ints>("pads"));
}

// A convolution of the input with the gradient, in which batch and channels have changed places.
Value conv_grad_weight_body(const Node& node, Value grad, Value input) {
  const Ints& strides = node.attribute<Ints>("strides");
  const Ints& dilations = node.attribute<Ints>("dilations");
  const Ints& pads = node.attribute<Ints>("pads");
  const int64_t groups = node.attribute<int64_t>("group");
  const Dim& channels = node.type.shape[1];
  Shape swapped = input.shape();
  swapped[0] = channels;
  swapped[1] = input.size(0) * groups;
  const Dim plane = product(std::span(swapped).subspan(2));
  const Value images =
      reshape(swap_axes(reshape(input, {input.size(0), groups, channels, plane}), 0, 2), swapped);

  Shape shape{channels, grad.size(1)};
  for (int64_t axis = 0; axis < std::ssize(strides); ++axis) {
    const Dim reach = (grad.size(axis + 2) - 1) * strides[axis] + 1;
    shape.push_back((input.size(axis + 2) + 2 * pads[axis] - reach) / dilations[axis] + 1);
  }
  const Attributes attributes{
      {"strides", dilations}, {"dilations", strides}, {"pads", pads}, {"group", groups}};
  const Value products = grad.builder().add(Op::Conv, {images, swap_axes(grad, 0, 1)},
                                            {grad.dtype(), shape}, attributes);
  return crop(node, swap_axes(products, 0, 1), Ints(strides.size(), 0));
}

Values aten_body(Builder& g, const Node& node, const Values& inputs) {
  ensure(node.call->body != nullptr, "an op that only PyTorch computes was to be inlined");
  return node.call->body(g, arguments_of(g, node, inputs), results_of(node));
}

Values body(Builder& g, const Node& node, const Values& inputs) {
  switch (node.op) {
    case Op::Aten: return aten_body(g, node, inputs);
    case Op::Softmax:
    case Op::LogSoftmax: return {softmax_body(node, inputs[0])};
    case Op::LayerNormalization: return {layer_norm_body(node, inputs)};
    case Op::BatchNormalization: return {batch_norm_body(node, inputs)};
    case Op::Gelu: return {gelu_body(node, inputs[0])};
    case Op::Attention:
    case Op::AttentionGrad: return attention_body(node, inputs);
    case Op::Recurrence:
    case Op::RecurrenceGrad: return recurrence_body(node, inputs);
    case Op::StridedWrite: return {strided_write_body(node, inputs[0], inputs[1])};
    case Op::Philox: return {philox_body(node, inputs[0], inputs[1])};
    case Op::ConvGradInput: return {conv_grad_input_body(node, inputs[0], inputs[1])};
    case Op::ConvGradWeight: return {conv_grad_weight_body(node, inputs[0], inputs[1])};
    case Op::MaxPoolWithIndices:
    case Op::MaxPoolGrad: return pooling_body(node, inputs);
    case Op::IntMatMul:
    case Op::Int4MatMul:
    case Op::ScaledMatMul:
    case Op::GroupedMatMul: return {product_body(node, inputs)};
    case Op::QuantizedMatMul:
    case Op::IntConv: return {quantized_body(node, inputs)};
    case Op::BagSums: return {bag_sums_body(node, inputs)};
    default: internal_error("an op has no body");
  }
}

}  // namespace

Graph inline_bodies(const Graph& graph, const std::function<bool(const Node&)>& keep) {
  const auto inlined = [&](const Node& node) {
    const OpKind kind = kind_of(node.op);
    return (kind == OpKind::Composite || kind == OpKind::Function) && !keep(node);
  };
  Graph result = graph;
  while (std::any_of(result.nodes.begin(), result.nodes.end(), inlined)) {
    std::map<const Node*, Values> bodies;
    result = rewrite(result, [&](Builder& g, const Node& node, const Values& inputs) {
      if (inlined(node)) return std::optional((bodies[&node] = body(g, node, inputs))[0]);
      if (node.op != Op::Extra || !inlined(result[node.inputs[0]])) return std::optional<Value>();
      return std::optional(bodies[&result[node.inputs[0]]].at(node.attribute<int64_t>("index")));
    });
  }
  return result;
}

// The second pass also measures how far the first has rounded the mean, and corrects for that. So
// equal elements have exactly their value as their mean, and no variance.
Moments moments(Value x, const Ints& axes) {
  const Value rough = mean(x, axes);
  const Value deviation = x - rough;
  const Value error = mean(deviation, axes);
  const Value variance = mean(deviation * deviation, axes) - error * error;
  // Less than this is the rounding of that difference. An infinite mean leaves NaN as the error.
  const Value is_noise = variance < 1e-4 * error * error;
  return {where(error == error, rough + error, rough), where(is_noise, 0, variance)};
}

Value masked_softmax(Value x, int64_t axis) {
  const Value weights = x.builder().add(Op::Softmax, {x}, x.type(), {{"axis", axis}});
  return where(reduce(Op::ReduceMax, x, {axis}) == -kInfinity, 0, weights);
}

Value extra(Value first, int64_t index, TensorType type) {
  return first.builder().add(Op::Extra, {first}, std::move(type), {{"index", index}});
}

}  // namespace torch_ort::graph
