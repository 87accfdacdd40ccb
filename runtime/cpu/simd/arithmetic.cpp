// The elementwise ops whose plain loops the compiler vectorizes. Integers wrap, by a build flag.

#include <cmath>
#include <functional>

#include "runtime/cpu/simd/simd.h"

namespace torch_ort::runtime::cpu::CPU_CAPABILITY {
namespace {

using graph::Op;

template <class Result, class T, class Function, bool IsRepeated = false>
void map_one(const Instruction& instruction, Frame& frame) {
  const auto row = [](int64_t count, Result* result, const T* x) {
    fill_row(count, result, Function(), reader<T, IsRepeated>(x));
  };
  for_each_row<Result>(instruction, frame, row, Operand<T, IsRepeated>(instruction, frame, 0));
}

template <class Result, class T, class Function, bool First, bool Second>
void map_two(const Instruction& instruction, Frame& frame) {
  const auto row = [](int64_t count, Result* result, const T* x, const T* y) {
    fill_row(count, result, Function(), reader<T, First>(x), reader<T, Second>(y));
  };
  for_each_row<Result>(instruction, frame, row, Operand<T, First>(instruction, frame, 0),
                       Operand<T, Second>(instruction, frame, 1));
}

template <class T, bool First, bool Second>
void choose(const Instruction& instruction, Frame& frame) {
  const auto row = [](int64_t count, T* result, const int32_t* condition, const T* x, const T* y) {
    fill_row(
        count, result, [](int32_t holds, T a, T b) { return holds != 0 ? a : b; },
        reader<int32_t, false>(condition), reader<T, First>(x), reader<T, Second>(y));
  };
  for_each_row<T>(instruction, frame, row, Operand<int32_t>(instruction, frame, 0),
                  Operand<T, First>(instruction, frame, 1),
                  Operand<T, Second>(instruction, frame, 2));
}

template <class T, class Result = T, class Function>
Run unary(Function /*function*/) {
  return map_one<Result, T, Function>;
}

template <class T, class Result = T, class Function>
Run binary(Repeated repeated, Function /*function*/) {
  if (repeated == 1) return map_two<Result, T, Function, true, false>;
  if (repeated == 2) return map_two<Result, T, Function, false, true>;
  return map_two<Result, T, Function, false, false>;
}

template <std::integral T>
Run compute_particular(Op op, Repeated repeated) {
  switch (op) {
    case Op::Not: return unary<T>(std::logical_not<>());
    case Op::BitwiseNot: return unary<T>(std::bit_not<>());
    case Op::Mod: return binary<T>(repeated, std::modulus<>());
    case Op::And:
    case Op::BitwiseAnd: return binary<T>(repeated, std::bit_and<>());
    case Op::Or:
    case Op::BitwiseOr: return binary<T>(repeated, std::bit_or<>());
    case Op::Xor:
    case Op::BitwiseXor: return binary<T>(repeated, std::bit_xor<>());
    default: return nullptr;
  }
}

template <std::floating_point T>
Run compute_particular(Op op, Repeated repeated) {
  switch (op) {
    case Op::Sqrt: return unary<T>([](T a) { return std::sqrt(a); });
    case Op::Floor: return unary<T>([](T a) { return std::floor(a); });
    case Op::Ceil: return unary<T>([](T a) { return std::ceil(a); });
    case Op::Round: return unary<T>([](T a) { return std::nearbyint(a); });
    // ATen's vectors do not give the exact remainder of a large quotient.
    case Op::Mod: return binary<T>(repeated, [](T a, T b) { return std::fmod(a, b); });
    default:
      return transcendental(op, sizeof(T) == 4 ? graph::DType::Float32 : graph::DType::Float64,
                            repeated);
  }
}

template <class T>
T absolute(T a) {
  if constexpr (std::is_integral_v<T>) return a < 0 ? -a : a;
  return std::abs(a);
}

template <class T>
Run compute_on(Op op, Repeated repeated) {
  switch (op) {
    case Op::Abs: return unary<T>([](T a) { return absolute(a); });
    case Op::Neg: return unary<T>(std::negate<>());
    case Op::Relu: return unary<T>([](T a) { return a < 0 ? 0 : a; });
    case Op::IsNaN: return unary<T, int32_t>([](T a) { return std::isnan(a); });
    case Op::Add: return binary<T>(repeated, std::plus<>());
    case Op::Sub: return binary<T>(repeated, std::minus<>());
    case Op::Mul: return binary<T>(repeated, std::multiplies<>());
    case Op::Div: return binary<T>(repeated, std::divides<>());
    case Op::Max: return binary<T>(repeated, Greatest());
    case Op::Min: return binary<T>(repeated, Least());
    case Op::Equal: return binary<T, int32_t>(repeated, std::equal_to<>());
    case Op::Less: return binary<T, int32_t>(repeated, std::less<>());
    case Op::LessOrEqual: return binary<T, int32_t>(repeated, std::less_equal<>());
    case Op::Where:
      return std::array<Run, 4>{choose<T, false, false>, choose<T, true, false>,
                                choose<T, false, true>, choose<T, true, true>}
          .at(repeated >> 1);
    default: return compute_particular<T>(op, repeated);
  }
}

}  // namespace

Run compute(Op op, graph::DType dtype, Repeated repeated) {
  return with_register_type(dtype, [&]<class T>(T) { return compute_on<T>(op, repeated); });
}

Run spread(graph::DType dtype) {
  return with_register_type(dtype,
                            []<class T>(T) -> Run { return map_one<T, T, std::identity, true>; });
}

void check(const Instruction& instruction, Frame& frame) {
  const auto [rows, columns] = frame.extent(instruction.form);
  const auto condition = frame.operand<const int32_t>(instruction, 0);
  int32_t holds = 1;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) holds &= condition.row(row)[column];
  }
  if (holds != 0) return;
  __atomic_store_n(frame.locate(instruction).tile<int32_t>().data, 1, __ATOMIC_RELAXED);
}

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
