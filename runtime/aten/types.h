#pragma once

#include <c10/core/ScalarType.h>

#include <array>
#include <optional>

#include "runtime/graph/dtype.h"

namespace torch_ort::runtime {

// In the order of graph::DType.
inline constexpr std::array kScalarTypes{
    c10::kBool, c10::kByte,     c10::kChar,  c10::kShort,  c10::kInt,           c10::kLong,
    c10::kHalf, c10::kBFloat16, c10::kFloat, c10::kDouble, c10::kFloat8_e4m3fn, c10::kFloat8_e5m2};

inline c10::ScalarType scalar_type(graph::DType dtype) {
  return kScalarTypes.at(static_cast<size_t>(dtype));
}

// Graphs have no complex or quantized values, and no unsigned ones wider than a byte.
inline std::optional<graph::DType> find_dtype(c10::ScalarType type) {
  static constexpr auto kDTypes = [] {
    std::array<std::optional<graph::DType>, c10::NumScalarTypes> dtypes;
    for (size_t index = 0; index < kScalarTypes.size(); ++index) {
      dtypes.at(static_cast<size_t>(kScalarTypes.at(index))) = static_cast<graph::DType>(index);
    }
    return dtypes;
  }();
  return kDTypes.at(static_cast<size_t>(type));
}

inline graph::DType dtype_of(c10::ScalarType type) {
  const auto dtype = find_dtype(type);
  TORCH_CHECK_TYPE(dtype, "torch_ort graphs cannot hold values of dtype ", type);
  return *dtype;
}

}  // namespace torch_ort::runtime
