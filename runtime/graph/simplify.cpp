#include "runtime/graph/simplify.h"

#include <algorithm>
#include <cmath>

#include "runtime/graph/ops.h"
#include "runtime/graph/size_queries.h"

namespace torch_ort::graph {
namespace {

bool is_empty(const Shape& shape) {
  return std::find(shape.begin(), shape.end(), 0) != shape.end();
}

std::optional<Value> simplify_transpose(const Node& node, Value x) {
  const Ints& permutation = node.attribute<Ints>("perm");
  if (x.node().op == Op::Transpose) {
    return transpose(x.input(0), permuted(x.node().attribute<Ints>("perm"), permutation));
  }
  if (std::is_sorted(permutation.begin(), permutation.end())) return x;
  return std::nullopt;
}

std::optional<Value> simplify_view(const Node& node, Value x) {
  if (node.op == Op::Transpose) return simplify_transpose(node, x);
  if (always_equal(node.type.shape, x.shape())) return x;
  if (node.op == x.node().op && node.op != Op::Slice) return x.builder().copy(node, {x.input(0)});
  if (node.op == Op::Expand && always_equal(numel(node.type), x.numel())) {
    return reshape(x, node.type.shape);
  }
  return std::nullopt;
}

std::optional<Value> simplify_reduction(Builder& g, const Node& node, Value x) {
  if (is_empty(x.shape())) return full(g, node.type, node.op == Op::ReduceProd ? 1 : 0);
  if (node.type.shape != x.shape()) return std::nullopt;
  // The product keeps the dependence on x, through which a failed check is reported.
  if (node.op == Op::ArgMax || node.op == Op::ArgMin) return cast(x == x, DType::Int64) * 0;
  return x;
}

// Folds the casts of small whole and half numbers, which even bfloat16 holds exactly.
std::optional<Value> cast_constant(Value x, DType dtype) {
  const Number literal = x.node().literal();
  const double number = std::visit([](auto held) { return static_cast<double>(held); }, literal);
  const double units = is_floating(dtype) ? 2 * std::abs(number) : number;
  if (is_float8(dtype) && number != 0) return std::nullopt;
  if (units < 0 || units > 127 || units != std::floor(units)) return std::nullopt;
  return x.builder().constant(dtype, number);
}

// Even bfloat16 holds every 8-bit integer exactly.
bool is_widened_byte(Value x) {
  return x.node().op == Op::Cast && is_floating(x.dtype()) && !is_float8(x.dtype()) &&
         x.input(0).dtype() <= DType::Int8;
}

std::optional<Value> simplify_cast(Value x, DType dtype) {
  if (x.dtype() == dtype) return x;
  if (x.node().op == Op::Constant) return cast_constant(x, dtype);
  if (x.node().op == Op::Cast && x.dtype() == DType::Float32 && is_half(dtype) &&
      x.input(0).dtype() == dtype) {
    return x.input(0);
  }
  if (is_floating(dtype) && is_widened_byte(x)) return cast(x.input(0), dtype);
  return std::nullopt;
}

// The gradient of an embedding is rows scattered into zeros. With tied weights it is added to
// another gradient, and the rows can go straight into that one.
std::optional<Value> add_scattered(Value dense, Value sparse) {
  const Node& node = sparse.node();
  if (node.op != Op::ScatterElements || dense.type() != sparse.type()) return std::nullopt;
  const bool adds =
      node.find("reduction") != nullptr && node.attribute<std::string>("reduction") == "add";
  const Value base = sparse.input(0);
  if (!adds || base.node().op != Op::Expand || !is_constant(base.input(0), 0)) return std::nullopt;
  return dense.builder().copy(node, {dense, sparse.input(1), sparse.input(2)});
}

// A result with elements, from an operand without any.
std::optional<Value> simplify_empty_operand(Builder& g, const Node& node, const Values& inputs) {
  switch (node.op) {
    case Op::ConvGradInput:
    case Op::ConvGradWeight:
    case Op::IntMatMul:
    case Op::QuantizedMatMul:
    case Op::GroupedMatMul:
    case Op::MatMul: return full(g, node.type, 0);
    case Op::Gemm: return expand(inputs[2], node.type.shape);
    case Op::StridedWrite:
    case Op::ScatterElements: return inputs[0];
    case Op::Concat: {
      Values parts = inputs;
      std::erase_if(parts, [](Value part) { return is_empty(part.shape()); });
      return g.copy(node, parts);
    }
    default: return std::nullopt;
  }
}

}  // namespace

bool is_constant(Value value, double number) {
  if (value.node().op != Op::Constant) return false;
  return std::visit([&](auto literal) { return static_cast<double>(literal) == number; },
                    value.node().literal());
}

std::optional<Value> simplify(Builder& g, const Node& node, const Values& inputs) {
  if (is_empty(node.type.shape)) {
    if (node.op == Op::Expand && inputs[0].node().op == Op::Constant) return std::nullopt;
    return full(g, node.type, 0);
  }
  if (kind_of(node.op) == OpKind::View) return simplify_view(node, inputs[0]);
  if (kind_of(node.op) == OpKind::Reduction) return simplify_reduction(g, node, inputs[0]);
  if (std::any_of(inputs.begin(), inputs.end(), [](Value x) { return is_empty(x.shape()); })) {
    return simplify_empty_operand(g, node, inputs);
  }
  switch (node.op) {
    case Op::Cast: return simplify_cast(inputs[0], node.type.dtype);
    case Op::Add:
      if (const auto sum = add_scattered(inputs[0], inputs[1])) return sum;
      return add_scattered(inputs[1], inputs[0]);
    case Op::Mul:
      if (is_constant(inputs[0], 1)) return inputs[1];
      if (is_constant(inputs[1], 1)) return inputs[0];
      break;
    case Op::Concat:
      if (inputs.size() == 1) return inputs[0];
      break;
    default: break;
  }
  return std::nullopt;
}

}  // namespace torch_ort::graph
