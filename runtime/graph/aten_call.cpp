#include "runtime/graph/aten_call.h"

#include <bit>

#include "runtime/graph/ops.h"

namespace torch_ort::graph {
namespace {

using Slot = AtenCall::Slot;
using Kind = Slot::Kind;

int64_t bits_of(Number number) {
  return std::visit([](auto held) { return std::bit_cast<int64_t>(held); }, number);
}

// Moves the values and sizes of arguments to a node.
struct Packer {
  Slot operator()(std::monostate /*none*/) { return {}; }
  Slot operator()(double real) { return {Kind::Real, DType::Float64, bits_of(real)}; }
  Slot operator()(const std::string& text) { return {.kind = Kind::Text, .text = text}; }

  Slot operator()(Value tensor) {
    inputs.push_back(tensor);
    return {Kind::Tensor};
  }

  // A kernel takes a number from the host, which has a Scalar but not the result of a Cast.
  Slot operator()(const PythonNumber& number) {
    const Value x = number.value;
    if (x.node().op == Op::Constant) return {Kind::Literal, x.dtype(), bits_of(x.node().literal())};
    const bool is_cast = x.node().op == Op::Cast && x.input(0).node().op == Op::Scalar;
    inputs.push_back(is_cast ? x.input(0) : x);
    return {Kind::Number, x.dtype()};
  }

  Slot operator()(const Dim& integer) {
    sizes.push_back({integer});
    return {Kind::Integer};
  }

  Slot operator()(const Shape& integers) {
    sizes.push_back(integers);
    return {Kind::Integers};
  }

  Slot operator()(const OptionalValues& tensors) {
    Slot slot{Kind::Tensors};
    for (const std::optional<Value>& tensor : tensors) {
      slot.is_present.push_back(tensor.has_value());
      if (tensor) inputs.push_back(*tensor);
    }
    return slot;
  }

  Values inputs;
  std::vector<Shape> sizes;
};

}  // namespace

Number AtenCall::Slot::number() const {
  return is_floating(dtype) ? Number(std::bit_cast<double>(literal)) : literal;
}

Values add_aten_call(Builder& g, AtenCall call, const std::vector<Argument>& arguments,
                     const TensorTypes& results) {
  Packer packer;
  for (const Argument& argument : arguments) call.slots.push_back(std::visit(packer, argument));
  for (const auto& [dtype, shape] : results) {
    call.result_dtypes.push_back(dtype);
    packer.sizes.push_back(shape);
  }
  Values values{g.add({.op = Op::Aten,
                       .type = results.front(),
                       .sizes = std::move(packer.sizes),
                       .call = std::make_shared<const AtenCall>(std::move(call))},
                      packer.inputs)};
  for (int64_t index = 1; index < std::ssize(results); ++index) {
    values.push_back(g.add(Op::Extra, {values[0]}, results[index], {{"index", index}}));
  }
  return values;
}

std::vector<Argument> arguments_of(Builder& g, const Node& node, const Values& inputs) {
  auto input = inputs.begin();
  auto sizes = node.sizes.begin();
  const auto unpack = [&](const Slot& slot) -> Argument {
    switch (slot.kind) {
      case Kind::None: return {};
      case Kind::Tensor: return *input++;
      case Kind::Number: return PythonNumber{cast(*input++, slot.dtype)};
      case Kind::Literal: return PythonNumber{g.constant(slot.dtype, slot.number())};
      case Kind::Integer: return sizes++->front();
      case Kind::Integers: return *sizes++;
      case Kind::Real: return std::get<double>(slot.number());
      case Kind::Text: return slot.text;
      case Kind::Tensors: break;
    }
    OptionalValues tensors;
    for (const bool is_present : slot.is_present)
      tensors.push_back(is_present ? std::optional(*input++) : std::nullopt);
    return tensors;
  };
  std::vector<Argument> arguments;
  for (const Slot& slot : node.call->slots) arguments.push_back(unpack(slot));
  return arguments;
}

TensorTypes results_of(const Node& node) {
  TensorTypes types;
  auto shape = node.sizes.end() - std::ssize(node.call->result_dtypes);
  for (const DType dtype : node.call->result_dtypes) types.push_back({dtype, *shape++});
  return types;
}

bool have_same_call(const Node& a, const Node& b) {
  // Nothing says that a kernel with no body gives the same twice.
  if (!a.call || !b.call || !a.call->body) return a.call == b.call;
  return a.call->name == b.call->name && a.call->slots == b.call->slots &&
         a.call->result_dtypes == b.call->result_dtypes &&
         a.call->default_dtype == b.call->default_dtype;
}

}  // namespace torch_ort::graph
