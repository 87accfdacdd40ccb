#include "runtime/graph/ops.h"

#include <algorithm>

namespace torch_ort::graph {
namespace {

bool is_bool(Value x) { return x.dtype() == DType::Bool; }

}  // namespace

Value apply(Op op, std::initializer_list<Operand> operands, Attributes attributes) {
  const size_t conditions = op == Op::Where || op == Op::Guard ? 1 : 0;
  const auto* typed = std::find_if(operands.begin() + conditions, operands.end(),
                                   [](const Operand& x) { return x.held.index() == 0; });
  ensure(typed != operands.end(), "an elementwise op has only literals");
  const Value model = std::get<Value>(typed->held);

  Values inputs;
  Shape shape;
  for (const Operand& operand : operands) {
    const auto* number = std::get_if<Number>(&operand.held);
    const Value input = number != nullptr ? model.builder().constant(model.dtype(), *number)
                                          : std::get<Value>(operand.held);
    const DType expected = inputs.size() < conditions ? DType::Bool : model.dtype();
    ensure(input.dtype() == expected, "the operands of an elementwise op differ in dtype");
    shape = broadcast_shapes(shape, input.shape());
    inputs.push_back(input);
  }
  const DType dtype = is_predicate(op) ? DType::Bool : model.dtype();
  return model.builder().add(op, inputs, {dtype, std::move(shape)}, std::move(attributes));
}

Value cast(Value x, DType dtype) {
  if (x.dtype() == dtype) return x;
  // PyTorch takes this route so that negative numbers wrap.
  if (is_floating(x.dtype()) && dtype == DType::UInt8) x = cast(x, DType::Int64);
  return x.builder().add(Op::Cast, {x}, {dtype, x.shape()});
}

Value operator~(Value x) { return apply(is_bool(x) ? Op::Not : Op::BitwiseNot, {x}); }
Value operator&(Value a, Operand b) { return apply(is_bool(a) ? Op::And : Op::BitwiseAnd, {a, b}); }
Value operator|(Value a, Operand b) { return apply(is_bool(a) ? Op::Or : Op::BitwiseOr, {a, b}); }
Value operator^(Value a, Operand b) { return apply(is_bool(a) ? Op::Xor : Op::BitwiseXor, {a, b}); }

Value guard(Value valid, Value x, Operand safe, Check check) {
  return apply(Op::Guard, {valid, x, safe}, {{"check", x.builder().add_check(std::move(check))}});
}

Value full(Builder& g, const TensorType& type, Number number) {
  return expand(g.constant(type.dtype, number), type.shape);
}

Value iota(Builder& g, const Dim& count) { return g.add(Op::Range, {}, {DType::Int64, {count}}); }

Value coordinates(Builder& g, const Shape& shape, int64_t axis) {
  return along_axis(iota(g, shape[axis]), axis, std::ssize(shape));
}

Value reshape(Value x, Shape shape) {
  const Dim before = x.numel();
  const Dim after = product(shape);
  ensure(before == after || !before.is_number() || !after.is_number(),
         "a reshape changes the number of elements");
  return x.builder().add(Op::Reshape, {x}, {x.dtype(), std::move(shape)});
}

Value unsqueeze(Value x, int64_t axis) {
  Shape shape = x.shape();
  shape.insert(shape.begin() + axis, 1);
  return reshape(x, std::move(shape));
}

Value along_axis(Value vector, int64_t axis, int64_t rank) {
  Shape shape(rank - axis, 1);
  shape.front() = vector.numel();
  return reshape(vector, std::move(shape));
}

Value transpose(Value x, Ints permutation) {
  TensorType type{x.dtype(), permuted(x.shape(), permutation)};
  return x.builder().add(Op::Transpose, {x}, std::move(type), {{"perm", std::move(permutation)}});
}

Value swap_axes(Value x, int64_t a, int64_t b) {
  Ints permutation = axis_range(0, x.rank());
  if (a != b) std::swap(permutation[a], permutation[b]);
  return transpose(x, std::move(permutation));
}

Value expand(Value x, Shape shape) {
  return x.builder().add(Op::Expand, {x}, {x.dtype(), std::move(shape)});
}

Value slice(Value x, const Shape& starts, const Shape& counts, const Shape& steps) {
  return x.builder().add(Op::Slice, {x}, {x.dtype(), counts}, {}, {starts, steps});
}

Value narrow(Value x, int64_t axis, const Dim& start, const Dim& count, const Dim& step) {
  Shape starts(x.rank(), 0);
  Shape counts = x.shape();
  Shape steps(x.rank(), 1);
  starts[axis] = start;
  counts[axis] = count;
  steps[axis] = step;
  return slice(x, starts, counts, steps);
}

Value concat(const Values& parts, int64_t axis) {
  TensorType type = parts.front().type();
  type.shape[axis] = 0;
  for (const Value part : parts) type.shape[axis] = type.shape[axis] + part.size(axis);
  return parts.front().builder().add(Op::Concat, parts, std::move(type), {{"axis", axis}});
}

Value gather(Value data, Value indices, int64_t axis) {
  Shape shape = data.shape();
  shape.insert(shape.erase(shape.begin() + axis), indices.shape().begin(), indices.shape().end());
  return data.builder().add(Op::Gather, {data, indices}, {data.dtype(), std::move(shape)},
                            {{"axis", axis}});
}

Value gather_elements(Value data, Value indices, int64_t axis) {
  return data.builder().add(Op::GatherElements, {data, indices}, {data.dtype(), indices.shape()},
                            {{"axis", axis}});
}

Value scatter(Value data, Value indices, Value updates, int64_t axis, std::string reduction) {
  Attributes attributes{{"axis", axis}};
  if (!reduction.empty()) attributes.emplace_back("reduction", std::move(reduction));
  return data.builder().add(Op::ScatterElements, {data, expand(indices, updates.shape()), updates},
                            data.type(), std::move(attributes));
}

Value top_k(Value x, int64_t axis, const Dim& count, bool largest) {
  TensorType type{DType::Int64, x.shape()};
  type.shape[axis] = count;
  return x.builder().add(Op::TopK, {is_bool(x) ? cast(x, DType::UInt8) : x}, std::move(type),
                         {{"axis", axis}, {"largest", int64_t{largest}}});
}

Value cumsum(Value x, int64_t axis) {
  return x.builder().add(Op::CumSum, {x}, x.type(), {{"axis", axis}});
}

Value reduce(Op op, Value x, Ints axes) {
  TensorType type = x.type();
  if (op == Op::ArgMax || op == Op::ArgMin) type.dtype = DType::Int64;
  std::sort(axes.begin(), axes.end());
  for (const int64_t axis : axes) type.shape[axis] = 1;
  return x.builder().add(op, {x}, std::move(type), {{"axes", std::move(axes)}});
}

Value mean(Value x, Ints axes) {
  const Dim count = product(permuted(x.shape(), axes));
  return sum(x, std::move(axes)) / size_like(x, count);
}

Value any(Value x, Ints axes) {
  return cast(reduce(Op::ReduceMax, cast(x, DType::UInt8), std::move(axes)), DType::Bool);
}

Value matmul(Value a, Value b) {
  Shape shape = broadcast_shapes({a.shape().begin(), a.shape().end() - 2},
                                 {b.shape().begin(), b.shape().end() - 2});
  shape.insert(shape.end(), {a.size(-2), b.size(-1)});
  return a.builder().add(Op::MatMul, {a, b}, {a.dtype(), std::move(shape)});
}

}  // namespace torch_ort::graph
