#include "runtime/cuda/library.h"

#include <ATen/ops/addmm.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/cumsum.h>
#include <ATen/ops/matmul.h>
#include <ATen/ops/max_pool2d.h>
#include <ATen/ops/scatter.h>
#include <ATen/ops/scatter_add.h>
#include <ATen/ops/scatter_reduce.h>
#include <ATen/ops/sort.h>
#include <ATen/ops/topk.h>

#include "runtime/cuda/attention_library.h"

namespace torch_ort::runtime::cuda {
namespace {

using graph::Ints;
using graph::Node;
using graph::Op;

std::optional<at::Tensor> optional_operand(const Tensors& operands, size_t index) {
  return index < operands.size() ? std::optional(operands[index]) : std::nullopt;
}

// ONNX lists the padding before each axis and then after each, and the rules make them equal.
at::IntArrayRef padding_of(const Node& node) {
  const Ints& pads = node.attribute<Ints>("pads");
  return {pads.data(), pads.size() / 2};
}

at::Tensor convolution(const Node& node, const Tensors& x) {
  return at::convolution(x[0], x[1], optional_operand(x, 2), node.attribute<Ints>("strides"),
                         padding_of(node), node.attribute<Ints>("dilations"), /*transposed=*/false,
                         Ints(padding_of(node).size(), 0), node.attribute<int64_t>("group"));
}

at::Tensor convolution_input_gradient(const Node& node, const at::Tensor& grad,
                                      const at::Tensor& weight) {
  const Ints& strides = node.attribute<Ints>("strides");
  const Ints& dilations = node.attribute<Ints>("dilations");
  Ints extra;
  for (int64_t axis = 0; axis < std::ssize(strides); ++axis) {
    const int64_t reached = (grad.size(axis + 2) - 1) * strides[axis] +
                            (weight.size(axis + 2) - 1) * dilations[axis] + 1;
    extra.push_back(node.type.shape[axis + 2].number() + 2 * padding_of(node)[axis] - reached);
  }
  return at::convolution(grad, weight, {}, strides, padding_of(node), dilations,
                         /*transposed=*/true, extra, node.attribute<int64_t>("group"));
}

at::Tensor convolution_weight_gradient(const Node& node, const at::Tensor& grad,
                                       const at::Tensor& input) {
  const Ints& strides = node.attribute<Ints>("strides");
  const Ints& dilations = node.attribute<Ints>("dilations");
  // Only the weight's shape matters.
  const at::Tensor weight = grad.new_empty(graph::to_ints(node.type.shape));
  return std::get<1>(at::convolution_backward(
      grad, input, weight, {}, strides, padding_of(node), dilations, /*transposed=*/false,
      Ints(strides.size(), 0), node.attribute<int64_t>("group"), {false, true, false}));
}

at::Tensor max_pool(const Node& node, const at::Tensor& x) {
  return at::max_pool2d(x, node.attribute<Ints>("kernel_shape"), node.attribute<Ints>("strides"),
                        padding_of(node), node.attribute<Ints>("dilations"),
                        node.attribute<int64_t>("ceil_mode") != 0);
}

at::Tensor scatter(const Node& node, const Tensors& x, at::Tensor result) {
  const int64_t axis = node.attribute<int64_t>("axis");
  if (node.find("reduction") == nullptr) return at::scatter_out(result, x[0], axis, x[1], x[2]);
  const std::string& reduction = node.attribute<std::string>("reduction");
  if (reduction == "add") return at::scatter_add_out(result, x[0], axis, x[1], x[2]);
  return at::scatter_reduce_out(result, x[0], axis, x[1], x[2],
                                reduction == "mul" ? "prod" : "a" + reduction);
}

at::Tensor top_k(const Node& node, const at::Tensor& x) {
  const int64_t axis = node.attribute<int64_t>("axis");
  const int64_t count = node.type.shape[axis].number();
  const bool largest = node.attribute<int64_t>("largest") != 0;
  return std::get<1>(count == x.size(axis) ? at::sort(x, /*stable=*/true, axis, largest)
                                           : at::topk(x, count, axis, largest));
}

}  // namespace

Tensors call_library(const Node& node, Tensors operands, at::Tensor result,
                     const CallState& state) {
  switch (node.op) {
    case Op::MatMul: return {at::matmul_out(result, operands[0], operands[1])};
    case Op::Gemm: return {at::addmm_out(result, operands[2], operands[0], operands[1])};
    case Op::CumSum: return {at::cumsum_out(result, operands[0], node.attribute<int64_t>("axis"))};
    case Op::Conv: return {convolution(node, operands)};
    case Op::ConvGradInput: return {convolution_input_gradient(node, operands[0], operands[1])};
    case Op::ConvGradWeight: return {convolution_weight_gradient(node, operands[0], operands[1])};
    case Op::ScatterElements: return {scatter(node, operands, std::move(result))};
    case Op::TopK: return {top_k(node, operands[0])};
    case Op::MaxPool: return {max_pool(node, operands[0])};
    case Op::Attention:
    case Op::AttentionGrad: return call_attention(node, std::move(operands), state);
    default: internal_error("no library call for " + std::string(graph::name_of(node.op)));
  }
}

}  // namespace torch_ort::runtime::cuda
