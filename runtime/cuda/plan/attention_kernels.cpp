#include "runtime/cuda/plan/attention_kernels.h"

#include "runtime/cuda/plan/placement.h"

namespace torch_ort::runtime::cuda {
namespace {

using namespace graph;

constexpr int64_t kLongestGridAxis = 65535;
constexpr int64_t kMostFlashFeatures = 192;  // beyond that, some GPUs lack its backward pass

const char* training_kernel(const Graph& graph, const Node& node, AttentionSupport support) {
  const bool drops = node.find("dropout") != nullptr;
  if (support < (drops ? AttentionSupport::Full : AttentionSupport::WithoutDropout)) return nullptr;
  const Ints query = sizes_of(graph[node.inputs[0]]);
  const Ints key = sizes_of(graph[node.inputs[1]]);
  if (node.type.dtype == DType::Float64 || query[3] % 8 != 0) return nullptr;
  if (std::max(query[0], query[1]) > kLongestGridAxis) return nullptr;
  if (node.find("scale") != nullptr && node.attribute<double>("scale") <= 0) return nullptr;
  // Flash attention aligns a causal mask with the last query, and PyTorch with the first.
  const bool is_plain = node.attribute<int64_t>("is_masked") == 0 &&
                        (node.attribute<int64_t>("is_causal") == 0 || query[2] == key[2]);
  if (is_plain && is_half(node.type.dtype) && query[3] <= kMostFlashFeatures) return "flash";
  return query[1] == key[1] ? "efficient" : nullptr;
}

}  // namespace

Graph choose_attention_kernels(Graph graph, AttentionSupport support) {
  std::vector<bool> has_extras(graph.nodes.size());
  for (const Node& node : graph.nodes) {
    if (node.op == Op::Extra) has_extras[node.inputs[0]] = true;
  }
  for (ValueId id = 0; id < graph.size(); ++id) {
    Node& node = graph.nodes[id];
    if (!is_attention(node.op)) continue;
    const bool trains =
        node.op == Op::AttentionGrad || has_extras[id] || node.find("dropout") != nullptr;
    if (const char* kernel = trains ? training_kernel(graph, node, support) : "any") {
      node.attributes.emplace_back("kernel", kernel);
    }
  }
  return graph;
}

}  // namespace torch_ort::runtime::cuda
