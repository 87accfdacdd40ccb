// Convolutions, their gradients, and max pooling.

#include <ATen/Context.h>
#include <ATen/native/ConvUtils.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/cudnn_convolution.h>
#include <ATen/ops/cudnn_convolution_relu.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/max_pool2d_with_indices.h>
#include <ATen/ops/max_pool2d_with_indices_backward.h>

#include <algorithm>

#include "runtime/library/family.h"
#include "runtime/plan/epilogues.h"

namespace torch_ort::runtime::library {
namespace {

using namespace graph;

// Each element of a convolution's output is a sum over one filter.
Dim flops(const Graph& graph, const Node& node) {
  const TensorType& output = node.op == Op::Conv ? node.type : graph[node.inputs[0]].type;
  const TensorType& weight = node.op == Op::ConvGradWeight ? node.type : graph[node.inputs[1]].type;
  return 2 * numel(output) * product(std::span(weight.shape).subspan(1, output.shape.size() - 1));
}

// ONNX lists the padding before each axis and then after each, and the rules make them equal.
at::IntArrayRef padding_of(const Node& node) {
  const Ints& pads = node.attribute<Ints>("pads");
  return {pads.data(), pads.size() / 2};
}

// Whether ATen would hand this convolution of images to cuDNN.
bool is_for_cudnn(const Call& call) {
  const Node& node = call.node;
  const Tensors& x = call.operands;
  if (!x[0].is_cuda() || x[0].dim() != 4) return false;
  return at::native::select_conv_backend(
             x[0], x[1], std::nullopt, c10::fromIntArrayRefSlow(node.attribute<Ints>("strides")),
             c10::fromIntArrayRefSlow(padding_of(node)),
             c10::fromIntArrayRefSlow(node.attribute<Ints>("dilations")), /*transposed=*/false,
             {0, 0}, node.attribute<int64_t>("group"),
             std::nullopt) == at::native::ConvBackend::Cudnn;
}

bool can_write_directly(const Call& call) {
  const at::MemoryFormat format =
      at::native::cudnn_conv_suggest_memory_format(call.operands[0], call.operands[1]);
  return call.result.defined() && call.result.suggest_memory_format() == format &&
         call.result.is_contiguous(format) && call.operands.size() == 2 && is_for_cudnn(call);
}

// With groups and channels-last operands, oneDNN gives wrong numbers for a filter such as 3 by 1,
// and for the gradient of a dilated one.
void avoid_onednn_faults(Call& call) {
  const Node& node = call.node;
  Tensors& x = call.operands;
  if (!x[0].is_cpu() || node.attribute<int64_t>("group") == 1) return;
  const auto is_channels_last = [](const at::Tensor& operand) {
    return operand.suggest_memory_format() != at::MemoryFormat::Contiguous;
  };
  if (std::ranges::none_of(x, is_channels_last)) return;
  const bool is_for_weight = node.op == Op::ConvGradWeight;
  const at::IntArrayRef sizes = is_for_weight ? call.sizes : x[1].sizes();
  const auto [shortest, longest] = std::ranges::minmax(sizes.slice(2));
  const bool is_dilated = std::ranges::max(node.attribute<Ints>("dilations")) > 1;
  if ((shortest == 1 && longest > 1) || (is_for_weight && is_dilated)) {
    for (at::Tensor& operand : x) operand = operand.clone(at::MemoryFormat::Contiguous);
  }
}

Tensors convolution(Call& call) {
  avoid_onednn_faults(call);
  const Node& node = call.node;
  const Tensors& x = call.operands;
  const auto bias = x.size() > 2 ? std::optional(x[2].contiguous()) : std::nullopt;
  const Ints& strides = node.attribute<Ints>("strides");
  const Ints& dilations = node.attribute<Ints>("dilations");
  const int64_t groups = node.attribute<int64_t>("group");
  const bool has_relu = plan::has_epilogue(node);
  const at::Context& aten = at::globalContext();
  const bool is_deterministic = aten.deterministicCuDNN() || aten.deterministicAlgorithms();
  if (has_relu && !is_deterministic && is_for_cudnn(call)) {
    return {
        at::cudnn_convolution_relu(x[0], x[1], bias, strides, padding_of(node), dilations, groups)};
  }
  if (!has_relu && node.find("direct") != nullptr && can_write_directly(call)) {
    return {at::cudnn_convolution_out(call.result, x[0], x[1], padding_of(node), strides, dilations,
                                      groups, aten.benchmarkCuDNN(), is_deterministic,
                                      aten.allowTF32CuDNN(at::Float32Op::CONV))};
  }
  const at::Tensor result = at::convolution(x[0], x[1], bias, strides, padding_of(node), dilations,
                                            /*transposed=*/false, Ints(strides.size(), 0), groups);
  return {has_relu ? result.relu_() : result};
}

Tensors input_gradient(Call& call) {
  avoid_onednn_faults(call);
  const Node& node = call.node;
  const at::Tensor& grad = call.operands[0];
  const at::Tensor& weight = call.operands[1];
  const Ints& strides = node.attribute<Ints>("strides");
  const Ints& dilations = node.attribute<Ints>("dilations");
  Ints extra;
  for (int64_t axis = 0; axis < std::ssize(strides); ++axis) {
    const int64_t reached = (grad.size(axis + 2) - 1) * strides[axis] +
                            (weight.size(axis + 2) - 1) * dilations[axis] + 1;
    extra.push_back(call.sizes[axis + 2] + 2 * padding_of(node)[axis] - reached);
  }
  return {at::convolution(grad, weight, {}, strides, padding_of(node), dilations,
                          /*transposed=*/true, extra, node.attribute<int64_t>("group"))};
}

Tensors weight_gradient(Call& call) {
  avoid_onednn_faults(call);
  const Node& node = call.node;
  const at::Tensor& grad = call.operands[0];
  const Ints& strides = node.attribute<Ints>("strides");
  const at::Tensor weight = grad.new_empty(call.sizes);  // only its shape matters
  return {std::get<1>(at::convolution_backward(grad, call.operands[1], weight, {}, strides,
                                               padding_of(node), node.attribute<Ints>("dilations"),
                                               /*transposed=*/false, Ints(strides.size(), 0),
                                               node.attribute<int64_t>("group"),
                                               {false, true, false}))};
}

Tensors max_pool(Call& call) {
  const Node& node = call.node;
  const auto [maxima, indices] = at::max_pool2d_with_indices(
      call.operands[0], node.attribute<Ints>("kernel_shape"), node.attribute<Ints>("strides"),
      padding_of(node), node.attribute<Ints>("dilations"),
      node.attribute<int64_t>("ceil_mode") != 0);
  return {maxima, indices};
}

Tensors max_pool_gradient(Call& call) {
  const Node& node = call.node;
  const at::Tensor& grad = call.operands[0];
  const at::Tensor& indices = call.operands[1];
  const at::MemoryFormat format =
      std::max(grad.suggest_memory_format(), indices.suggest_memory_format());
  // Only the shape and the layout of the input matter, so the result stands in for it.
  at::Tensor result = at::empty(call.sizes, grad.options(), format);
  return {at::max_pool2d_with_indices_backward_out(
      result, grad, result, node.attribute<Ints>("kernel_shape"), node.attribute<Ints>("strides"),
      padding_of(node), node.attribute<Ints>("dilations"),
      node.attribute<int64_t>("ceil_mode") != 0, indices.contiguous(format))};
}

plan::LibraryOp on_images(Op op) {
  return {op, Layout::ChannelsLastIfAnyOperandIs, /*allocates_result=*/true,
          op == Op::MaxPoolWithIndices || op == Op::MaxPoolGrad ? nullptr : flops};
}

}  // namespace

Family convolutions(Hardware hardware) {
  plan::LibraryOp forward = on_images(Op::Conv);
  forward.accept = marking("direct", hardware.writes_results_directly);
  plan::LibraryOp for_input = on_images(Op::ConvGradInput);
  plan::LibraryOp for_weight = on_images(Op::ConvGradWeight);
  if (hardware.is_cpu) {
    forward.layout = for_input.layout = Layout::ChannelsLastInOwnTypes;
    for_weight.layout = Layout::RowMajor;
  }
  return {
      {forward, convolution},
      {for_input, input_gradient},
      {for_weight, weight_gradient},
      {on_images(Op::MaxPoolWithIndices), max_pool},
      {on_images(Op::MaxPoolGrad), max_pool_gradient},
  };
}

}  // namespace torch_ort::runtime::library
