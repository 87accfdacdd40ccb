#include "runtime/export/opsets.h"

#include <fmt/format.h>

#include <numbers>

#include "runtime/export/onnx_node.h"
#include "runtime/export/refusal.h"
#include "runtime/graph/ops.h"
#include "runtime/graph/rewrite.h"

namespace torch_ort::runtime::exporting {
namespace {

using namespace graph;

// In the order of operations that runtimes fuse again.
Value spelled_out_gelu(const Node& node, Value x) {
  using std::numbers::sqrt2;
  if (node.attribute<std::string>("approximate") == "none") {
    const Value curve = erf(x / sqrt2);
    return x * 0.5 * (curve + 1);
  }
  const Value curve = tanh((x + pow(x, 3) * 0.044715) * (sqrt2 * std::numbers::inv_sqrtpi));
  // ONNX Runtime's fusion would remove an `x * 0.5` here, even if another formula read it.
  return x * (0.5 * (curve + 1));
}

// Before opset 18, all reductions but ReduceSum take their axes as an attribute.
std::optional<Value> with_axes_as_attribute(const Node& node, const Values& inputs) {
  const std::string op(op_type(node));
  if (op == "ReduceMax" || op == "ReduceMin" || op == "ReduceProd")
    return onnx_op(op, {inputs[0]}, node.type, node.attributes);
  if (op != "ReduceMean") return std::nullopt;
  return onnx_op(op, {inputs[0]}, node.type,
                 {{"axes", to_ints(inputs[1].node().sizes[0])},
                  {"keepdims", node.attribute<int64_t>("keepdims")}});
}

// The node's inputs are the signal and the axis, with no length between them.
Value dft_with_axis_as_attribute(Node node, const Values& inputs) {
  std::erase_if(node.attributes, [](const auto& entry) { return entry.first == kAbsent; });
  node.attributes.emplace_back("axis", static_cast<int64_t>(literal_of(inputs[1]).value()));
  return inputs[0].builder().copy(node, {inputs[0]});
}

// 0 for what all the opsets that we write have.
int64_t first_opset(const Node& node) {
  if (is_float8(node.type.dtype)) return 19;
  const Attribute* reduction = node.find("reduction");
  const auto reduces_by = [&](const char* name) {
    return reduction != nullptr && *reduction == Attribute(std::string(name));
  };
  const bool is_of_18 =
      op_type(node).starts_with("Bitwise") || reduces_by("max") || reduces_by("min");
  return is_of_18 ? 18 : 0;
}

}  // namespace

Graph fit_opset(const Graph& graph, int64_t opset) {
  return rewrite(graph, [&](Builder&, const Node& node, const Values& x) -> std::optional<Value> {
    int64_t first = first_opset(node);
    if (node.op == Op::Cast) first = std::max(first, first_opset(x[0].node()));
    if (opset < first && (node.op != Op::Cast || first > 18)) {
      throw Refusal(node.origin,
                    fmt::format("it needs a {} of opset {}, not {}", op_type(node), first, opset));
    }
    if (opset < 20 && node.op == Op::Gelu) return spelled_out_gelu(node, x[0]);
    if (opset < 20 && op_type(node) == "DFT") return dft_with_axis_as_attribute(node, x);
    return opset < 18 ? with_axes_as_attribute(node, x) : std::nullopt;
  });
}

}  // namespace torch_ort::runtime::exporting
