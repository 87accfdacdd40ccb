#include "runtime/plan/small_assemblies.h"

#include "runtime/graph/ops.h"
#include "runtime/graph/size_queries.h"

namespace torch_ort::runtime::plan {

using namespace graph;

std::optional<Value> select_halves(const Node& node, const Values& inputs) {
  // Each element is computed from both halves, which only a small kernel has time for.
  constexpr int64_t kMostBytes = 256 << 10;
  if (node.op != Op::Concat || inputs.size() != 2) return std::nullopt;
  const int64_t axis = node.attribute<int64_t>("axis");
  if (axis + 1 != inputs[0].rank() || reaches(nbytes(node.type), kMostBytes) ||
      !always_equal(inputs[0].size(axis), inputs[1].size(axis))) {
    return std::nullopt;
  }
  const Value is_first = unsqueeze(iota(inputs[0].builder(), 2), 1) == 0;
  return reshape(where(is_first, unsqueeze(inputs[0], axis), unsqueeze(inputs[1], axis)),
                 node.type.shape);
}

std::optional<Value> put_one_slice(const Node& node, const Values& inputs) {
  if (node.op != Op::ScatterElements || node.find("reduction") != nullptr ||
      !always_equal(inputs[1].size(node.attribute<int64_t>("axis")), 1)) {
    return std::nullopt;
  }
  return inputs[0].builder().add(Op::Put, inputs, node.type, node.attributes);
}

}  // namespace torch_ort::runtime::plan
