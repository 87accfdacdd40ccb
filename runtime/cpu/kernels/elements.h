#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/graph/dtype.h"

namespace torch_ort::runtime::cpu {

// Whether a product can read this type where it is, and widen it on the way to the registers.
constexpr bool widens_to_float(graph::DType dtype) {
  return is_half(dtype) || dtype == graph::DType::Int8;
}

// A pointer to float32, or to a type that widens to it.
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
