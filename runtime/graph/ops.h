#pragma once

// Functions that add nodes to a graph and work out their types. Axes are never negative here.

#include <concepts>
#include <initializer_list>
#include <limits>
#include <variant>

#include "runtime/graph/builder.h"

namespace torch_ort::graph {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

// A value, or a literal that takes the dtype of the value beside it.
struct Operand {
  Operand(Value value) : held(value) {}
  Operand(Number number) : held(number) {}
  Operand(double number) : held(Number(number)) {}
  template <std::integral T>
  Operand(T number) : held(Number(static_cast<int64_t>(number))) {}

  std::variant<Value, Number> held;
};

// An elementwise op. The operands broadcast, and all but the condition of a Where have one dtype.
Value apply(Op op, std::initializer_list<Operand> operands, Attributes attributes = {});
Value cast(Value x, DType dtype);

inline Value operator+(Operand a, Operand b) { return apply(Op::Add, {a, b}); }
inline Value operator-(Operand a, Operand b) { return apply(Op::Sub, {a, b}); }
inline Value operator*(Operand a, Operand b) { return apply(Op::Mul, {a, b}); }
inline Value operator/(Operand a, Operand b) { return apply(Op::Div, {a, b}); }
inline Value operator-(Value x) { return apply(Op::Neg, {x}); }
inline Value operator<(Operand a, Operand b) { return apply(Op::Less, {a, b}); }
inline Value operator<=(Operand a, Operand b) { return apply(Op::LessOrEqual, {a, b}); }
inline Value operator>(Operand a, Operand b) { return b < a; }
inline Value operator>=(Operand a, Operand b) { return b <= a; }
inline Value operator==(Operand a, Operand b) { return apply(Op::Equal, {a, b}); }

// Logical on bool, and bitwise on integers.
Value operator~(Value x);
Value operator&(Value a, Operand b);
Value operator|(Value a, Operand b);
Value operator^(Value a, Operand b);
inline Value operator!=(Operand a, Operand b) { return ~apply(Op::Equal, {a, b}); }

inline Value abs(Value x) { return apply(Op::Abs, {x}); }
inline Value exp(Value x) { return apply(Op::Exp, {x}); }
inline Value log(Value x) { return apply(Op::Log, {x}); }
inline Value sqrt(Value x) { return apply(Op::Sqrt, {x}); }
inline Value sin(Value x) { return apply(Op::Sin, {x}); }
inline Value cos(Value x) { return apply(Op::Cos, {x}); }
inline Value atan(Value x) { return apply(Op::Atan, {x}); }
inline Value pow(Operand x, Operand exponent) { return apply(Op::Pow, {x, exponent}); }
inline Value round(Value x) { return apply(Op::Round, {x}); }
inline Value tanh(Value x) { return apply(Op::Tanh, {x}); }
inline Value erf(Value x) { return apply(Op::Erf, {x}); }
inline Value floor(Value x) { return apply(Op::Floor, {x}); }
inline Value ceil(Value x) { return apply(Op::Ceil, {x}); }
inline Value is_nan(Value x) { return apply(Op::IsNaN, {x}); }
inline Value fmod(Operand a, Operand b) { return apply(Op::Mod, {a, b}, {{"fmod", 1}}); }
inline Value maximum(Operand a, Operand b) { return apply(Op::Max, {a, b}); }
inline Value minimum(Operand a, Operand b) { return apply(Op::Min, {a, b}); }
inline Value where(Value condition, Operand a, Operand b) {
  return apply(Op::Where, {condition, a, b});
}

// `x`, with `safe` in its place wherever `valid` is false, which also fails `check`.
Value guard(Value valid, Value x, Operand safe, Check check);

// `x` in the type that arithmetic on it is done in.
inline Value widen(Value x) { return cast(x, compute_type(x.dtype())); }
// A size as a value of the dtype of `like`.
inline Value size_like(Value like, const Dim& dim) {
  return cast(like.builder().size(dim), like.dtype());
}

Value full(Builder& g, const TensorType& type, Number number);
Value iota(Builder& g, const Dim& count);
// The coordinate along `axis`, in a shape that broadcasts against `shape`.
Value coordinates(Builder& g, const Shape& shape, int64_t axis);

Value reshape(Value x, Shape shape);
inline Value flatten(Value x) { return reshape(x, {x.numel()}); }
Value unsqueeze(Value x, int64_t axis);
// A vector, in a shape that broadcasts along `axis` of a tensor of `rank` axes.
Value along_axis(Value vector, int64_t axis, int64_t rank);
Value transpose(Value x, Ints permutation);
Value swap_axes(Value x, int64_t a, int64_t b);
Value expand(Value x, Shape shape);
Value slice(Value x, const Shape& starts, const Shape& counts, const Shape& steps);
Value narrow(Value x, int64_t axis, const Dim& start, const Dim& count, const Dim& step = 1);
Value concat(const Values& parts, int64_t axis);
Value gather(Value data, Value indices, int64_t axis);
Value gather_elements(Value data, Value indices, int64_t axis);
// `data`, with each update put at its index along the axis, or combined with what is there by
// "add", "mul", "max" or "min". The indices broadcast.
Value scatter(Value data, Value indices, Value updates, int64_t axis, std::string reduction = {});
inline Value scatter_add(Value data, Value indices, Value updates, int64_t axis) {
  return scatter(data, indices, updates, axis, "add");
}
// The positions of the least or the greatest elements, in order. A whole sort is stable.
Value top_k(Value x, int64_t axis, const Dim& count, bool largest);
Value cumsum(Value x, int64_t axis);

Value reduce(Op op, Value x, Ints axes);
inline Value sum(Value x, Ints axes) { return reduce(Op::ReduceSum, x, std::move(axes)); }
Value mean(Value x, Ints axes);
// Whether a bool value is true anywhere along the axes.
Value any(Value x, Ints axes);

// Both operands have at least two axes.
Value matmul(Value a, Value b);

}  // namespace torch_ort::graph
