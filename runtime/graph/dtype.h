#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <variant>

namespace torch_ort::graph {

enum class DType : uint8_t {
  Bool,
  UInt8,
  Int8,
  Int16,
  Int32,
  Int64,
  Float16,
  BFloat16,
  Float32,
  Float64,
  // These are only stored, cast, and multiplied by ScaledMatMul.
  Float8E4M3,
  Float8E5M2,
};

struct DTypeInfo {
  std::string_view name;
  int64_t bytes;
  int32_t onnx_code;  // TensorProto.DataType, which ONNX Runtime's C API numbers alike
};

inline constexpr std::array<DTypeInfo, 12> kDTypeInfo{{
    {"bool", 1, 9},
    {"uint8", 1, 2},
    {"int8", 1, 3},
    {"int16", 2, 5},
    {"int32", 4, 6},
    {"int64", 8, 7},
    {"float16", 2, 10},
    {"bfloat16", 2, 16},
    {"float32", 4, 1},
    {"float64", 8, 11},
    {"float8_e4m3fn", 1, 17},
    {"float8_e5m2", 1, 19},
}};

constexpr DTypeInfo info(DType dtype) { return kDTypeInfo.at(static_cast<size_t>(dtype)); }

constexpr bool is_floating(DType dtype) { return dtype >= DType::Float16; }
constexpr bool is_half(DType dtype) { return dtype == DType::Float16 || dtype == DType::BFloat16; }
constexpr bool is_float8(DType dtype) { return dtype >= DType::Float8E4M3; }
constexpr bool is_narrow_float(DType dtype) { return is_half(dtype) || is_float8(dtype); }

// The type in which PyTorch does arithmetic on `dtype`, before it rounds the result.
constexpr DType compute_type(DType dtype) {
  if (dtype == DType::Bool) return DType::Int32;
  return is_narrow_float(dtype) ? DType::Float32 : dtype;
}

using Number = std::variant<int64_t, double>;

// The least and greatest values of a type. Those of floating types are infinite.
Number lowest(DType dtype);
Number highest(DType dtype);

}  // namespace torch_ort::graph
