#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/graph/dtype.h"

namespace torch_ort::runtime::cpu {

// Whether a product can read this type where it is, and widen it on the way to the registers.
constexpr bool widens_to_float(graph::DType dtype) {
  return is_half(dtype) || dtype == graph::DType::Int8;
}

// What a product multiplies in each 32-bit word of a vector: one float, two bfloat16 that it sums
// in float32, or four bytes that it sums in int32. A word's elements are neighbours along the
// depth.
enum class Arithmetic : uint8_t { Floats = 1, Pairs = 2, Quads = 4 };

constexpr int64_t per_word(Arithmetic arithmetic) { return static_cast<int64_t>(arithmetic); }

// That of a packed weight.
constexpr Arithmetic arithmetic_of(graph::DType packed) {
  return static_cast<Arithmetic>(4 / graph::info(packed).bytes);
}

// A pointer to float32, to a type that widens to it, or to the integers of a product of bytes.
struct Elements {
  Elements(const float* data = nullptr) : Elements(data, graph::DType::Float32) {}
  // NOLINTNEXTLINE(*-const-cast): one type serves operands and results
  Elements(const void* data, graph::DType dtype) : address(const_cast<void*>(data)), dtype(dtype) {}

  bool are_floats() const { return dtype == graph::DType::Float32; }
  float* floats() const { return static_cast<float*>(address); }
  explicit operator bool() const { return address != nullptr; }

  Elements operator+(int64_t count) const {
    return {static_cast<std::byte*>(address) + count * graph::info(dtype).bytes, dtype};
  }
  Elements& operator+=(int64_t count) { return *this = *this + count; }

  void* address;
  graph::DType dtype;
};

}  // namespace torch_ort::runtime::cpu
