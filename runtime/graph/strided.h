#pragma once

// Reads and writes of strided tensors. A "memory" value is one whose row-major order is the order
// of a storage, whatever its shape.

#include <cstdint>

#include "runtime/graph/builder.h"

namespace torch_ort::graph {

struct Layout {
  Shape sizes;
  Shape strides;
  Dim offset;

  // The axes from outermost in memory to innermost.
  Ints memory_order() const;
  // Whether the tensor is always just the first `count` elements of memory, in some order of axes.
  bool fills(const Dim& count) const;
};

// The shape in which `layout` reads most directly from memory of `count` elements.
Shape memory_shape(const Layout& layout, const Dim& count);

Value read_strided(Value memory, const Layout& layout);

// The memory that a tensor with this value and layout fills.
Value to_memory(Value value, const Layout& layout);

// `memory` with `update` written at the given strides, which reach no element twice.
Value write_strided(Value memory, Value update, const Shape& strides, const Dim& offset);

// The position in memory of each element of a strided tensor.
Value strided_positions(Builder& g, const Shape& sizes, const Shape& strides, const Dim& offset);

}  // namespace torch_ort::graph
