#include "runtime/cuda/kernel/expressions.h"

#include <fmt/args.h>
#include <fmt/format.h>

#include <array>
#include <cmath>

#include "runtime/graph/ensure.h"

namespace torch_ort::runtime::cuda {
namespace {

using graph::DType;
using graph::Op;

// {f} is the suffix of a math function for the result's type. Integers must wrap, and NVRTC may
// assume that signed ones never do.
std::string_view pattern_of(Op op, bool is_floating) {
  switch (op) {
    case Op::Abs: return is_floating ? "fabs{f}({0})" : "{0} < 0 ? -u64({0}) : {0}";
    case Op::Neg: return is_floating ? "-{0}" : "-u64({0})";
    case Op::Exp: return "exp{f}({0})";
    case Op::Log: return "log{f}({0})";
    case Op::Sqrt: return "sqrt{f}({0})";
    case Op::Sin: return "sin{f}({0})";
    case Op::Cos: return "cos{f}({0})";
    case Op::Atan: return "atan{f}({0})";
    case Op::Tanh: return "tanh{f}({0})";
    case Op::Erf: return "erf{f}({0})";
    case Op::Floor: return "floor{f}({0})";
    case Op::Ceil: return "ceil{f}({0})";
    case Op::Round: return "rint{f}({0})";
    case Op::Relu: return "{0} < 0 ? 0 : {0}";
    case Op::IsNaN: return "{0} != {0}";
    case Op::Not: return "!{0}";
    case Op::BitwiseNot: return "~{0}";
    case Op::Add: return is_floating ? "{0} + {1}" : "u64({0}) + {1}";
    case Op::Sub: return is_floating ? "{0} - {1}" : "u64({0}) - {1}";
    case Op::Mul: return is_floating ? "{0} * {1}" : "u64({0}) * {1}";
    case Op::Div: return "{0} / {1}";
    case Op::Mod: return is_floating ? "fmod{f}({0}, {1})" : "{0} % {1}";
    case Op::Pow: return "pow{f}({0}, {1})";
    case Op::Max: return "ReduceMax::combine({0}, {1})";
    case Op::Min: return "ReduceMin::combine({0}, {1})";
    case Op::And:
    case Op::BitwiseAnd: return "{0} & {1}";
    case Op::Or:
    case Op::BitwiseOr: return "{0} | {1}";
    case Op::Xor:
    case Op::BitwiseXor: return "{0} ^ {1}";
    case Op::Equal: return "{0} == {1}";
    case Op::Less: return "{0} < {1}";
    case Op::LessOrEqual: return "{0} <= {1}";
    case Op::Where: return "{0} ? {1} : {2}";
    case Op::Guard: return "{0} ? {1} : fail({2}, {3})";
    default: internal_error(fmt::format("no kernel source for {}", graph::name_of(op)));
  }
}

}  // namespace

std::string_view memory_type(DType dtype) {
  constexpr std::array<std::string_view, 12> kNames{"bool",  "u8",     "i8",         "i16",
                                                    "i32",   "i64",    "Half",       "BFloat16",
                                                    "float", "double", "Float8E4M3", "Float8E5M2"};
  return kNames.at(static_cast<size_t>(dtype));
}

std::string_view register_type(DType dtype) {
  return is_narrow_float(dtype) ? "float" : memory_type(dtype);
}

std::string converted(std::string_view expression, DType dtype) {
  if (dtype == DType::BFloat16) return fmt::format("round_to_bfloat16(float({}))", expression);
  if (is_narrow_float(dtype))
    return fmt::format("float({}(float({})))", memory_type(dtype), expression);
  return fmt::format("{}({})", memory_type(dtype), expression);
}

std::string literal(graph::Number number, DType dtype) {
  if (const auto* integer = std::get_if<int64_t>(&number)) {
    // The lowest int64 has no decimal literal.
    const bool is_plain = *integer != std::get<int64_t>(lowest(DType::Int64));
    return converted(is_plain ? fmt::format("{}", *integer) : "1ULL << 63", dtype);
  }
  const double real = std::get<double>(number);
  if (std::isnan(real)) return converted("not_a_number()", dtype);
  if (std::isinf(real)) return converted(real < 0 ? "-infinity()" : "infinity()", dtype);
  return converted(fmt::format("{:#}", real), dtype);
}

std::string expression(Op op, DType dtype, const std::vector<std::string>& operands) {
  fmt::dynamic_format_arg_store<fmt::format_context> arguments;
  for (const std::string& operand : operands) arguments.push_back(operand);
  arguments.push_back(fmt::arg("f", dtype == DType::Float64 ? "" : "f"));
  return converted(fmt::vformat(pattern_of(op, is_floating(dtype)), arguments), dtype);
}

std::string cast_expression(DType from, DType to, const std::string& operand) {
  const bool is_byte = from == DType::Int8 || from == DType::UInt8;
  const bool is_exact = to == DType::Float32 || is_half(to);
  return is_byte && is_exact ? fmt::format("byte_to_float({})", operand) : converted(operand, to);
}

graph::Number neutral_element(Op op, DType dtype) {
  if (op == Op::ReduceMax || op == Op::ArgMax) return lowest(dtype);
  if (op == Op::ReduceMin || op == Op::ArgMin) return highest(dtype);
  return op == Op::ReduceProd ? 1 : 0;
}

}  // namespace torch_ort::runtime::cuda
