// Products of matrices.

#include <ATen/ops/addmm.h>
#include <ATen/ops/matmul.h>

#include "runtime/library/family.h"

namespace torch_ort::runtime::library {
namespace {

using namespace graph;

Dim flops(const Graph& graph, const Node& node) {
  return 2 * numel(node.type) * graph[node.inputs[0]].type.shape.back();
}

Tensors product(Call& call) {
  return {at::matmul_out(call.result, call.operands[0], call.operands[1])};
}

Tensors product_with_bias(Call& call) {
  return {at::addmm_out(call.result, call.operands[2], call.operands[0], call.operands[1])};
}

}  // namespace

Family products() {
  return {
      {{.op = Op::MatMul, .flops = flops}, product},
      {{.op = Op::Gemm, .flops = flops}, product_with_bias},
  };
}

}  // namespace torch_ort::runtime::library
