#include "runtime/plan/own_products.h"

#include <algorithm>

#include "runtime/graph/ops.h"
#include "runtime/graph/rewrite.h"
#include "runtime/graph/size_queries.h"

namespace torch_ort::runtime::plan {
namespace {

using namespace graph;

constexpr int64_t kMostLightPadding = 3;
// A shorter sum would gain nothing, and is often geometry, such as positions times frequencies.
constexpr int64_t kLeastNarrowedDepth = 32;

// The same numbers, from before the casts that widened them.
Value as_stored(Value x) {
  if (x.node().op == Op::Cast) {
    return is_exact_widening(x.input(0).dtype(), x.dtype()) ? as_stored(x.input(0)) : x;
  }
  if (kind_of(x.node().op) != OpKind::View) return x;
  const Value whole = as_stored(x.input(0));
  if (whole.dtype() == x.dtype()) return x;
  Node view = x.node();
  view.type.dtype = whole.dtype();
  return x.builder().copy(view, {whole});
}

// The library multiplies two matrices, or two batches, of one half type into float32.
std::optional<Value> narrow_operands(const Node& node, const Values& inputs) {
  if (node.op != Op::MatMul || node.type.dtype != DType::Float32) return std::nullopt;
  const Value a = as_stored(inputs[0]);
  const Value b = as_stored(inputs[1]);
  const bool fits = a.rank() == b.rank() &&
                    (a.rank() == 2 || (a.rank() == 3 && always_equal(a.size(0), b.size(0))));
  if (!fits || !is_half(a.dtype()) || a.dtype() != b.dtype()) return std::nullopt;
  return a.builder().copy(node, {a, b});
}

// The loops for few channels in each group take only float32.
bool has_narrow_groups(const Node& convolution, const Shape& weight) {
  return convolution.attribute<int64_t>("group") > 1 && guess(weight[1]) < 16;
}

}  // namespace

Graph narrow_products(Graph graph, const Target& target) {
  const auto narrows = [&](const Node& node) {
    const bool is_convolution =
        node.op == Op::Conv || node.op == Op::ConvGradInput || node.op == Op::ConvGradWeight;
    if (!is_convolution && node.op != Op::MatMul && node.op != Op::Gemm) return false;
    if (graph[node.inputs[0]].type.dtype != DType::Float32 ||
        !target.allows_bfloat16(node.settings, is_convolution)) {
      return false;
    }
    const Shape& second = graph[node.inputs[1]].type.shape;
    const Dim depth = is_convolution ? product(std::span(second).subspan(1))
                                     : graph[node.inputs[0]].type.shape.back();
    if (!always_at_most(kLeastNarrowedDepth, depth)) return false;
    return !is_convolution || (node.attribute<int64_t>("group") == 1 &&
                               std::ranges::max(node.attribute<Ints>("pads")) <= kMostLightPadding);
  };
  if (target.allows_bfloat16 == nullptr || std::ranges::none_of(graph.nodes, narrows)) return graph;
  return rewrite(graph, [&](Builder& g, const Node& node, Values inputs) {
    if (!narrows(node)) return std::optional<Value>();
    for (Value& operand : std::span(inputs).first(2)) operand = cast(operand, DType::BFloat16);
    return std::optional(g.copy(node, inputs));
  });
}

bool pads_heavily(const Node& node, const Shape& image) {
  constexpr double kMostGrowth = 3;
  constexpr double kMostElements = 1 << 21;
  const Ints& pads = node.attribute<Ints>("pads");
  auto plain = static_cast<double>(guess(image[0] * image[1]));
  double padded = plain;
  for (size_t axis = 2; axis < image.size(); ++axis) {
    const auto size = static_cast<double>(guess(image[axis]));
    plain *= size;
    padded *= size + 2 * static_cast<double>(pads[axis - 2]);
  }
  return std::ranges::max(pads) > kMostLightPadding &&
         padded > std::max(kMostGrowth * plain, kMostElements);
}

std::optional<Value> fit_own_product(const Node& node, const Values& inputs, const Target& target) {
  const bool is_convolution = node.op == Op::Conv;
  if (!is_convolution && node.op != Op::MatMul && node.op != Op::Gemm) return std::nullopt;
  if (is_convolution && pads_heavily(node, inputs[0].shape())) return std::nullopt;
  if (!target.owns(node.type.dtype)) return narrow_operands(node, inputs);
  Builder& g = inputs[0].builder();
  const bool takes_floats = is_convolution && has_narrow_groups(node, inputs[1].shape());
  const Values operands{takes_floats ? widen(inputs[0]) : as_stored(inputs[0]),
                        as_stored(inputs[1])};
  if (inputs.size() == 2 && !takes_floats) return g.copy(node, operands);

  Node wide = node;
  wide.op = is_convolution ? Op::Conv : Op::MatMul;
  wide.type.dtype = DType::Float32;
  const Value sums = g.copy(wide, operands);
  if (inputs.size() == 2) return cast(sums, node.type.dtype);
  const Value bias = widen(inputs[2]);
  return cast(sums + (is_convolution ? along_axis(bias, 1, sums.rank()) : bias), node.type.dtype);
}

}  // namespace torch_ort::runtime::plan
