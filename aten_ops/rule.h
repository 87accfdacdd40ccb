#pragma once

// What a lowering rule is given, by the device's tape and by an FX graph alike.

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "runtime/graph/aten_call.h"
#include "runtime/graph/ops.h"

namespace torch_ort::aten_ops {

using namespace graph;

// The value of a tensor or a number. None has no value.
inline std::optional<Value> value_of(const Argument& argument) {
  if (std::holds_alternative<std::monostate>(argument)) return std::nullopt;
  const auto* number = std::get_if<PythonNumber>(&argument);
  return number != nullptr ? number->value : std::get<Value>(argument);
}

// How the operands of a pointwise op are brought to one dtype.
enum class Promotion : uint8_t {
  Exact,   // the common dtype
  Common,  // the common dtype, computed in float32 if it is a half type
  Float,   // like Common, with the default dtype in place of integers
  Self,    // like Common, with the dtype of the first operand
};

// One call of an op: its arguments in schema order, and the types that its results must have.
class Call {
 public:
  Call(Builder& builder, std::string_view op, std::vector<Argument> arguments,
       std::vector<TensorType> results, DType default_dtype)
      : builder_(builder),
        op_(op),
        arguments_(std::move(arguments)),
        results_(std::move(results)),
        default_dtype_(default_dtype) {}

  Builder& builder() const { return builder_; }
  const TensorType& result(size_t index = 0) const { return results_.at(index); }
  const std::vector<TensorType>& results() const { return results_; }
  const std::vector<Argument>& arguments() const { return arguments_; }
  DType default_dtype() const { return default_dtype_; }
  // A check whose message names this op.
  Check check(Check::Kind kind, std::string_view problem) const;

  // Numbers in [0, 1), in float32 or float64. Only an op whose row is `random` may draw, once.
  Value uniform(const TensorType& type) const;
  // What it draws from. These follow the op's own arguments.
  Value seed() const;
  Value offset() const;

  template <class T>
  T get(size_t index) const;

  template <class T>
  std::optional<T> get_optional(size_t index) const {
    if (std::holds_alternative<std::monostate>(arguments_[index])) return std::nullopt;
    return get<T>(index);
  }

  // Casts `operands` to the dtype that they promote to, and `coefficients` along with them.
  void promote(Promotion promotion, std::initializer_list<size_t> operands,
               std::initializer_list<size_t> coefficients);
  // The dtype that the operands promoted to, before any widening.
  DType common_dtype() const { return common_dtype_.value_or(result().dtype); }

  // Whether any result has an element. If none has, the rule is not run.
  bool has_elements() const;
  Values empty_results() const;
  // Rounds and broadcasts what a rule computed to the types of the results.
  Values conform(const Values& computed) const;
  Values conform(Value computed) const { return conform(Values{computed}); }

 private:
  DType result_type(std::initializer_list<size_t> operands) const;

  Builder& builder_;
  std::string_view op_;
  std::vector<Argument> arguments_;
  std::vector<TensorType> results_;
  DType default_dtype_;
  std::optional<DType> common_dtype_;
};

template <class T>
T Call::get(size_t index) const {
  const Argument& argument = arguments_[index];
  if constexpr (std::is_same_v<T, Value>) {
    return value_of(argument).value();
  } else if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(std::get<Dim>(argument).number());
  } else if constexpr (std::is_same_v<T, Ints>) {
    return to_ints(std::get<Shape>(argument));
  } else {
    return std::get<T>(argument);
  }
}

// The op table's `rule` expressions, compiled. It returns one value for each result.
using Rule = Values (*)(Call&);

// An axis as PyTorch takes it: negative from the end, and with one axis on a 0-dim tensor.
inline int64_t wrap_axis(int64_t axis, int64_t rank) {
  return axis < 0 ? axis + std::max<int64_t>(rank, 1) : axis;
}

inline Ints all_but_channels(Value x) {
  Ints axes = axis_range(1, x.rank());
  axes[0] = 0;
  return axes;
}

inline Value at_least_1d(Value x) { return x.rank() == 0 ? reshape(x, {1}) : x; }

// A matrix whose rows are the last `axes` axes.
inline Value as_rows(Value x, int64_t axes) {
  const std::span<const Dim> shape = x.shape();
  return reshape(x, {product(shape.first(shape.size() - axes)), product(shape.last(axes))});
}

// Each position, or the nearest one that an axis of this size has.
inline Value within(Value positions, const Dim& size) {
  return minimum(maximum(positions, 0), size_like(positions, size - 1));
}

}  // namespace torch_ort::aten_ops
