#include "runtime/plan/own_products.h"

#include <algorithm>

#include "runtime/graph/ops.h"
#include "runtime/graph/size_queries.h"

namespace torch_ort::runtime::plan {
namespace {

using namespace graph;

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

}  // namespace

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
  return std::ranges::max(pads) > 3 && padded > std::max(kMostGrowth * plain, kMostElements);
}

std::optional<Value> fit_own_product(const Node& node, const Values& inputs, const Target& target) {
  const bool is_convolution = node.op == Op::Conv;
  if (!is_convolution && node.op != Op::MatMul && node.op != Op::Gemm) return std::nullopt;
  if (is_convolution && pads_heavily(node, inputs[0].shape())) return std::nullopt;
  if (!target.owns(node.type.dtype)) return narrow_operands(node, inputs);
  Builder& g = inputs[0].builder();
  const Values operands{as_stored(inputs[0]), as_stored(inputs[1])};
  if (inputs.size() == 2) return g.copy(node, operands);

  Node wide = node;
  wide.op = is_convolution ? Op::Conv : Op::MatMul;
  wide.type.dtype = DType::Float32;
  const Value sums = g.copy(wide, operands);
  const Value bias = widen(inputs[2]);
  return cast(sums + (is_convolution ? along_axis(bias, 1, sums.rank()) : bias), node.type.dtype);
}

}  // namespace torch_ort::runtime::plan
