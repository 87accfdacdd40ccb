#pragma once

// The functions that multiply matrices in narrow types, or in groups.

#include <optional>

#include "runtime/graph/builder.h"

namespace torch_ort::graph {

// Of two int8 matrices, in int32.
Value int_matmul(Value a, Value b);

// A weight of N rows and K columns in 4 bits, as PyTorch's CUDA kernel has it. It is int32, in the
// shape (N / 8, K / (32 J), 32, J). With k = 32 (J o + j) + 8 i + 2 t + e, the element (n, k) is
// nibble 4 e + i of the word (n / 8, o, 4 (n % 8) + t, j).
//
// `pairs` has two columns in each byte, the first in its high half.
Value pack_int4(Value pairs, const Shape& packed);

// x @ weight.T, where the weight is (nibble - 8) * scale + zero. Those two are the last axis of
// `scales`, whose shape is (K / group, N, 2).
//
// With a `block` B, the weight is as PyTorch's CPU kernel has it: bytes in the order
// (N / B, K, B / 2), each with a row in its low half and the row B / 2 further in its high one.
Value int4_matmul(Value x, Value packed, Value scales, int64_t group, int64_t block = 0);

// (a * a_scale) @ (b * b_scale) + bias, for matrices in float8 and scales in float32. The scales
// have one element each, or the shapes (rows, 1) and (1, columns).
struct ScaledOperands {
  Value a;
  Value b;
  Value a_scale;
  Value b_scale;
  std::optional<Value> bias;
};

Value scaled_matmul(const ScaledOperands& operands, DType dtype, bool sums_roughly);

// `ends` is int32, and tells where each group ends. It must not decrease, nor pass the axis that it
// divides. That is the rows of `a` if `b` has a matrix for each group, and rows past the last group
// then have no defined result. If `b` is one matrix it is the inner axis, and there is a product
// for each group.
Value grouped_matmul(Value a, Value b, Value ends);

// Whether the body of a grouped product picks a matrix for each row. That then reads little more
// than each group's matrix once.
bool has_few_rows_per_group(const Shape& a, const Shape& b);

// The result of a node of any of these functions, in simpler ops.
Value product_body(const Node& node, const Values& inputs);

}  // namespace torch_ort::graph
