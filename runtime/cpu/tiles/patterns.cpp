#include "runtime/cpu/tiles/patterns.h"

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

const Statement* Patterns::sum_read_twice(int statement) const {
  return computed(statement, Op::Add, 2);
}

std::optional<int> Patterns::beside(const Statement* pair, double number) const {
  const auto is_number = [&](auto given) {
    return static_cast<float>(given) == static_cast<float>(number);
  };
  for (size_t side = 0; pair != nullptr && side < 2; ++side) {
    const Statement& operand = body_.statements[pair->operands[side]];
    if (operand.kind == Statement::Kind::Literal && std::visit(is_number, operand.number)) {
      return pair->operands[1 - side];
    }
  }
  return std::nullopt;
}

std::optional<int> Patterns::logistic(const Statement& quotient) const {
  if (quotient.op != Op::Div) return std::nullopt;
  const std::optional<int> term = beside(part_of(quotient, 1, Op::Add), 1);
  const Statement* power = term ? computed(*term, Op::Exp, 1) : nullptr;
  const Statement* negated = power != nullptr ? part_of(*power, 0, Op::Neg) : nullptr;
  return negated != nullptr ? std::optional(negated->operands[0]) : std::nullopt;
}

std::optional<int> Patterns::gelu(const Statement& product) const {
  if (product.op != Op::Mul) return std::nullopt;
  const std::optional<int> term = beside(part_of(product, 1, Op::Add), 1);
  const Statement* erf = term ? computed(*term, Op::Erf, 1) : nullptr;
  if (erf == nullptr) return std::nullopt;
  const std::optional<int> x = beside(part_of(*erf, 0, Op::Mul), 1 / std::numbers::sqrt2);
  return x == beside(part_of(product, 0, Op::Mul), 0.5) ? x : std::nullopt;
}

std::optional<std::pair<Activation, int>> Patterns::activation(const Statement& result) const {
  if (const auto x = gelu(result)) return std::pair(Activation::Gelu, *x);
  if (const auto x = logistic(result); x && *x == result.operands[0]) {
    return std::pair(Activation::Silu, *x);
  }
  return std::nullopt;
}

}  // namespace torch_ort::runtime::cpu
