// The elementwise ops whose plain loops the compiler vectorizes. Integers wrap, by a build flag.

#include <cmath>
#include <functional>
#include <limits>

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

// A division that has no vector instruction. `Way::quickly` is vectorized, and is exact for the
// operands that `Way::fits`.
template <class T, class Way, bool First, bool Second>
void map_division(const Instruction& instruction, Frame& frame) {
  const auto row = [](int64_t count, T* result, const T* x, const T* y) {
    constexpr int64_t kChunk = 256;
    for (int64_t start = 0; start < count; start += kChunk) {
      const int64_t length = std::min(kChunk, count - start);
      const auto a = reader<T, First>(First ? x : x + start);
      const auto b = reader<T, Second>(Second ? y : y + start);
      int32_t all_fit = 1;
      for (int64_t i = 0; i < length; ++i) all_fit &= int32_t{Way::fits(a(i), b(i))};
      if (all_fit != 0) {
        fill_row(length, result + start, [](T p, T q) { return Way::quickly(p, q); }, a, b);
      } else {
        fill_row(length, result + start, [](T p, T q) { return Way::slowly(p, q); }, a, b);
      }
    }
  };
  for_each_row<T>(instruction, frame, row, Operand<T, First>(instruction, frame, 0),
                  Operand<T, Second>(instruction, frame, 1));
}

template <class T, class Way>
Run division(Repeated repeated) {
  return std::array<Run, 3>{map_division<T, Way, false, false>, map_division<T, Way, true, false>,
                            map_division<T, Way, false, true>}
      .at(repeated);
}

// The float64 quotient of a dividend under 2^53 is never rounded up to an integer.
template <std::integral T>
struct Quotient {
  static bool fits(T a, T /*b*/) {
    constexpr uint64_t kLimit = uint64_t{1} << 52;
    return sizeof(T) == 4 || static_cast<uint64_t>(a) + kLimit < 2 * kLimit;
  }
  static T quickly(T a, T b) {
    return static_cast<T>(static_cast<double>(a) / static_cast<double>(b));
  }
  static T slowly(T a, T b) { return a / b; }
};

template <std::integral T>
struct IntegerRemainder : Quotient<T> {
  static T quickly(T a, T b) { return a - Quotient<T>::quickly(a, b) * b; }
  static T slowly(T a, T b) { return a % b; }
};

// While the quotient has bits for a fraction, its whole part is right or one too large, and a fused
// multiply-add gives what is left exactly.
template <std::floating_point T>
struct FloatRemainder {
  static bool fits(T a, T b) {
    using Limits = std::numeric_limits<T>;
    return (std::abs(a) < std::abs(b) / Limits::epsilon()) & (std::abs(b) <= Limits::max());
  }
  static T quickly(T a, T b) {
    const T left = std::fma(-std::floor(std::abs(a / b)), std::abs(b), std::abs(a));
    return std::copysign(left < 0 ? left + std::abs(b) : left, a);
  }
  static T slowly(T a, T b) { return std::fmod(a, b); }
};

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
    case Op::Div: return division<T, Quotient<T>>(repeated);
    case Op::Mod: return division<T, IntegerRemainder<T>>(repeated);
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
    case Op::Div: return binary<T>(repeated, std::divides<>());
    // ATen's vectors do not give the exact remainder of a large quotient.
    case Op::Mod: return division<T, FloatRemainder<T>>(repeated);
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
