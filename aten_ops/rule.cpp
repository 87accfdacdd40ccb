#include "aten_ops/rule.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "aten_ops/float8.h"

namespace torch_ort::aten_ops {
namespace {

int category(DType dtype) {
  if (dtype == DType::Bool) return 0;
  return is_floating(dtype) ? 2 : 1;
}

DType promote_types(DType a, DType b) {
  const auto [low, high] = std::minmax(a, b);
  if (low == DType::UInt8 && high == DType::Int8) return DType::Int16;
  if (low == DType::Float16 && high == DType::BFloat16) return DType::Float32;
  return high;
}

}  // namespace

Check Call::check(Check::Kind kind, std::string_view problem) const {
  return {kind, fmt::format("{} (in {})", problem, op_)};
}

Value Call::seed() const { return get<Value>(arguments_.size() - 2); }
Value Call::offset() const { return get<Value>(arguments_.size() - 1); }

Value Call::uniform(const TensorType& type) const {
  const Values state{seed(), offset()};
  if (type.dtype == DType::Float32) return builder_.add(Op::Philox, state, type);
  Shape pairs = type.shape;
  pairs.emplace_back(2);
  const Value drawn = cast(builder_.add(Op::Philox, state, {DType::Float32, pairs}), type.dtype);
  const auto part = [&](int64_t index) { return narrow(drawn, drawn.rank() - 1, index, 1); };
  return reshape(part(0) + part(1) * 0x1p-24, type.shape);
}

// As torch.result_type: tensors with axes outrank 0-dim tensors, which outrank Python numbers, and
// a lower rank counts only if it is of a higher category.
DType Call::result_type(std::initializer_list<size_t> operands) const {
  std::array<std::optional<DType>, 3> by_rank;
  for (const size_t index : operands) {
    const auto value = get_optional<Value>(index);
    if (!value) continue;
    const bool is_number = std::holds_alternative<PythonNumber>(arguments_[index]);
    const DType dtype = is_number && is_floating(value->dtype()) ? default_dtype_ : value->dtype();
    auto& joined = by_rank.at(is_number ? 2 : static_cast<size_t>(value->rank() == 0));
    joined = promote_types(joined.value_or(dtype), dtype);
  }
  DType result = DType::Bool;
  for (const auto& dtype : by_rank) {
    if (dtype && category(*dtype) > category(result)) result = *dtype;
  }
  return result;
}

void Call::promote(Promotion promotion, std::initializer_list<size_t> operands,
                   std::initializer_list<size_t> coefficients) {
  DType common =
      promotion == Promotion::Self ? get<Value>(*operands.begin()).dtype() : result_type(operands);
  if (promotion == Promotion::Float && !is_floating(common)) common = default_dtype_;
  common_dtype_ = common;
  const DType compute = promotion == Promotion::Exact ? common : compute_type(common);

  for (const auto& indices : {operands, coefficients}) {
    for (const size_t index : indices) {
      const auto value = get_optional<Value>(index);
      if (!value) continue;
      // A scalar keeps its digits in half-precision arithmetic.
      const bool is_scalar = value->rank() == 0 && is_half(common);
      arguments_[index] = cast(is_scalar ? *value : cast(*value, common), compute);
    }
  }
}

bool Call::has_elements() const {
  return std::any_of(results_.begin(), results_.end(),
                     [](const TensorType& type) { return product(type.shape) != 0; });
}

Values Call::empty_results() const {
  Values values;
  for (const TensorType& type : results_) values.push_back(full(builder_, type, 0));
  return values;
}

Values Call::conform(const Values& computed) const {
  ensure(computed.size() == results_.size(), "a rule returned the wrong number of results");
  Values conformed;
  for (size_t i = 0; i < computed.size(); ++i) {
    Value value = computed[i];
    const auto& [dtype, shape] = results_[i];
    if (product(shape) == 0) value = builder_.constant(dtype, 0);  // empty, or not asked for
    if (common_dtype_ && value.dtype() == compute_type(*common_dtype_)) {
      value = cast(value, *common_dtype_);
    }
    ensure(broadcast_shapes(shape, value.shape()).size() == shape.size(),
           "a result has extra axes");
    if (dtype == DType::Float8E4M3 && value.dtype() != dtype && saturates_float8) {
      value = maximum(minimum(cast(value, DType::Float32), 448), -448);
    }
    conformed.push_back(expand(cast(value, dtype), shape));
  }
  return conformed;
}

}  // namespace torch_ort::aten_ops
