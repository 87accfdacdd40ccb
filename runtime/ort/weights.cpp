#include "runtime/ort/weights.h"

namespace torch_ort::runtime::ort {
namespace {

using namespace graph;

// With fewer rows a product is bound by reading its weight, and a packed copy would gain nothing.
constexpr int64_t kFewestRows = 8;

// Whether every operand but the first is a weight that ONNX Runtime can pack or fold.
bool has_weights(const Node& node) {
  if (node.op == Op::Conv || node.op == Op::BatchNormalization) return true;
  if (node.op != Op::MatMul && node.op != Op::Gemm) return false;
  return element_count(node.type) >= kFewestRows * node.type.shape.back().number();
}

}  // namespace

std::vector<size_t> find_weights(const Graph& graph) {
  std::vector<bool> is_weight(graph.size());
  for (ValueId id = graph.size() - 1; id >= 0; --id) {
    const Node& node = graph[id];
    const bool only_rearranges = node.op == Op::Reshape || node.op == Op::Transpose;
    if (is_weight[id] && only_rearranges) is_weight[node.inputs[0]] = true;
    if (node.type.dtype != DType::Float32 || !has_weights(node)) continue;
    for (size_t i = 1; i < node.inputs.size(); ++i) {
      const ValueId operand = node.inputs[i];
      if (node.op != Op::MatMul || graph[operand].type.shape.size() == 2) is_weight[operand] = true;
    }
  }
  std::vector<size_t> weights;
  for (size_t input = 0; input < graph.inputs.size(); ++input) {
    if (is_weight[graph.inputs[input]]) weights.push_back(input);
  }
  return weights;
}

}  // namespace torch_ort::runtime::ort
