#include "runtime/cpu/tiles/patterns.h"

#include <bit>
#include <numbers>

namespace torch_ort::runtime::cpu {

using graph::Op;
using plan::Statement;

Patterns::Patterns(const plan::Body& body) : body_(body), uses_(body.statements.size()) {
  for (const Statement& statement : body.statements) {
    for (const int operand : statement.operands) ++uses_[operand];
  }
  for (const plan::Store& each : body.stores) ++uses_[each.statement];
}

const Statement* Patterns::computed(int statement, std::optional<Op> op, int uses) const {
  const Statement& found = body_.statements[statement];
  const bool fits = found.kind == Statement::Kind::Compute &&
                    found.dtype == graph::DType::Float32 && found.op == op.value_or(found.op) &&
                    uses_[statement] == uses;
  return fits ? &found : nullptr;
}

const Statement* Patterns::part_of(const Statement& whole, size_t index,
                                   std::optional<Op> op) const {
  return computed(whole.operands[index], op, 1);
}

const Statement* Patterns::sum_inside(const Activated& activated) const {
  return computed(activated.argument, Op::Add, activated.reads);
}

// -0 is not taken for 0.
bool Patterns::is_number(int statement, double number) const {
  const auto bits = [](auto value) { return std::bit_cast<int32_t>(static_cast<float>(value)); };
  const Statement& found = body_.statements[statement];
  return found.kind == Statement::Kind::Literal && std::visit(bits, found.number) == bits(number);
}

std::optional<int> Patterns::before(const Statement* pair, double number) const {
  if (pair == nullptr || !is_number(pair->operands[1], number)) return std::nullopt;
  return pair->operands[0];
}

std::optional<int> Patterns::beside(const Statement* pair, double number) const {
  if (pair != nullptr && is_number(pair->operands[0], number)) return pair->operands[1];
  return before(pair, number);
}

std::optional<int> Patterns::logistic(const Statement& quotient) const {
  if (quotient.op != Op::Div) return std::nullopt;
  const std::optional<int> term = beside(part_of(quotient, 1, Op::Add), 1);
  const Statement* power = term ? computed(*term, Op::Exp, 1) : nullptr;
  const Statement* negated = power != nullptr ? part_of(*power, 0, Op::Neg) : nullptr;
  return negated != nullptr ? std::optional(negated->operands[0]) : std::nullopt;
}

std::optional<Activated> Patterns::leaky_relu(const Statement& choice) const {
  const Statement& test = body_.statements[choice.operands[0]];
  const Statement* product = part_of(choice, 2, Op::Mul);
  const int x = choice.operands[1];
  const bool fits = test.kind == Statement::Kind::Compute && test.op == Op::Less &&
                    is_number(test.operands[0], 0) && test.operands[1] == x && product != nullptr &&
                    product->operands[0] == x;
  if (!fits) return std::nullopt;
  return Activated{Activation::LeakyRelu, x, 3, {product->operands[1]}};
}

std::optional<Activated> Patterns::clamp(const Statement& least) const {
  const Statement* greatest = part_of(least, 0, Op::Max);
  if (greatest == nullptr) return std::nullopt;
  return Activated{
      Activation::Clamp, greatest->operands[0], 1, {greatest->operands[1], least.operands[1]}};
}

std::optional<Activated> Patterns::hard_swish(const Statement& product) const {
  std::optional<int> x = product.operands[1];
  for (const auto& [op, number] :
       {std::pair(Op::Div, 6), {Op::Min, 6}, {Op::Max, 0}, {Op::Add, 3}}) {
    if (x) x = before(computed(*x, op, 1), number);
  }
  if (x != product.operands[0]) return std::nullopt;
  return Activated{Activation::HardSwish, product.operands[0], 2, {}};
}

std::optional<Activated> Patterns::silu(const Statement& quotient) const {
  if (logistic(quotient) != quotient.operands[0]) return std::nullopt;
  return Activated{Activation::Silu, quotient.operands[0], 2, {}};
}

std::optional<Activated> Patterns::gelu(const Statement& product) const {
  const std::optional<int> term = beside(part_of(product, 1, Op::Add), 1);
  const Statement* erf = term ? computed(*term, Op::Erf, 1) : nullptr;
  if (erf == nullptr) return std::nullopt;
  const std::optional<int> x = beside(part_of(*erf, 0, Op::Mul), 1 / std::numbers::sqrt2);
  if (!x || x != beside(part_of(product, 0, Op::Mul), 0.5)) return std::nullopt;
  return Activated{Activation::Gelu, *x, 2, {}};
}

std::optional<Activated> Patterns::activation(const Statement& result) const {
  if (result.dtype != graph::DType::Float32) return std::nullopt;
  switch (result.op) {
    case Op::Relu: return Activated{Activation::Relu, result.operands[0], 1, {}};
    case Op::Where: return leaky_relu(result);
    case Op::Min: return clamp(result);
    case Op::Div: return silu(result);
    case Op::Mul:
      if (auto found = gelu(result)) return found;
      return hard_swish(result);
    default: return std::nullopt;
  }
}

}  // namespace torch_ort::runtime::cpu
