#include "runtime/cuda/plan/cost.h"

#include "runtime/cuda/plan/plan.h"

namespace torch_ort::runtime::cuda {
namespace {

using namespace graph;

// Each element of the output is a sum over one filter.
int64_t convolution_flops(const TensorType& output, const TensorType& weight) {
  return 2 * element_count(output) * (element_count(weight) / weight.shape[0].number());
}

// An axis that is broadcast is read once.
int64_t bytes_in(const TensorView& view) {
  int64_t bytes = info(view.type.dtype).bytes;
  for (size_t axis = 0; axis < view.type.shape.size(); ++axis) {
    if (view.placement.strides[axis] != 0) bytes *= view.type.shape[axis].number();
  }
  return bytes;
}

}  // namespace

int64_t flops_of(const Graph& graph, const Node& node) {
  const auto operand = [&](size_t index) -> const TensorType& {
    return graph[node.inputs[index]].type;
  };
  switch (node.op) {
    case Op::MatMul:
    case Op::Gemm: return 2 * element_count(node.type) * operand(0).shape.back().number();
    case Op::Conv: return convolution_flops(node.type, operand(1));
    case Op::ConvGradInput: return convolution_flops(operand(0), operand(1));
    case Op::ConvGradWeight: return convolution_flops(operand(0), node.type);
    case Op::Attention:
    case Op::AttentionGrad: {
      const int64_t products = node.op == Op::Attention ? 2 : 4;
      const int64_t whole = 2 * products * element_count(operand(0)) * operand(1).shape[2].number();
      return node.attribute<int64_t>("is_causal") != 0 ? whole / 2 : whole;
    }
    default: return 0;
  }
}

void count_cost(const Graph& graph, Plan& plan) {
  Cost& cost = plan.cost;
  for (const Step& step : plan.steps) {
    const auto* call = std::get_if<LibraryCall>(&step.action);
    if (call == nullptr) {
      ++cost.launches;
      continue;
    }
    ++cost.library_calls;
    cost.library_flops += flops_of(graph, call->node);
    for (const TensorView& operand : call->operands) cost.library_bytes += bytes_in(operand);
    for (const auto& [index, result] : call->results) cost.library_bytes += bytes_in(result);
  }
}

}  // namespace torch_ort::runtime::cuda
