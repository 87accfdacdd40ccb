#include "runtime/ort/freezing.h"

#include <algorithm>
#include <utility>

namespace torch_ort::runtime::ort {
namespace {

using namespace graph;

// With fewer rows a product is bound by reading its weight, and a packed copy would gain nothing.
constexpr int64_t kFewestRows = 8;
constexpr int64_t kFewestBytes = int64_t{1} << 16;

// Whether every operand but the first is a weight that ONNX Runtime can pack or fold.
bool has_weights(const Node& node) {
  if (node.op == Op::Conv || node.op == Op::BatchNormalization) return true;
  if (node.op != Op::MatMul && node.op != Op::Gemm) return false;
  return element_count(node.type) >= kFewestRows * node.type.shape.back().number();
}

}  // namespace

WeightWatch::WeightWatch(const Graph& graph) {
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
  for (size_t input = 0; input < graph.inputs.size(); ++input) {
    const ValueId id = graph.inputs[input];
    if (is_weight[id]) candidates_.push_back({input, byte_count(graph[id].type)});
  }
}

std::optional<Weights> WeightWatch::observe(const Bindings& bindings) {
  if (bindings.stamps.empty()) return std::nullopt;
  std::erase_if(steady_, [&](const Weight& weight) { return !weight.is_in(bindings); });
  int64_t bytes = 0;
  for (const Weight& weight : steady_) {
    bytes += std::ranges::lower_bound(candidates_, weight.input, {}, &Candidate::input)->bytes;
  }
  if (bytes > kMostFrozenBytes) return std::nullopt;
  if (bytes < kFewestBytes) {
    runs_ = 0;
    steady_.clear();
    for (const auto& [input, size] : candidates_) {
      if (bindings.stamps[input] != 0)
        steady_.push_back({input, bindings.stamps[input], bindings.inputs[input]});
    }
  }
  if (++runs_ <= patience_) return std::nullopt;
  patience_ = longer_patience(patience_);
  return std::exchange(steady_, {});
}

}  // namespace torch_ort::runtime::ort
