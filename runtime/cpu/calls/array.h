#pragma once

#include <c10/util/SmallVector.h>

#include <span>
#include <vector>

#include "runtime/cpu/kernels/elements.h"
#include "runtime/graph/graph.h"

namespace torch_ort::runtime::cpu {

using Numbers = c10::SmallVector<int64_t, 5>;

// A tensor of a call.
struct Array {
  Elements data;
  Numbers sizes;
  Numbers strides;

  int64_t rank() const { return std::ssize(sizes); }
};

// The operands, and then the results. One that is not needed has no data.
using Arrays = std::span<const Array>;

}  // namespace torch_ort::runtime::cpu
