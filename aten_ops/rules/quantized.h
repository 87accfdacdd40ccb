#pragma once

#include "aten_ops/rules/convolution.h"
#include "runtime/graph/quantized.h"
#include "runtime/graph/size_queries.h"

namespace torch_ort::aten_ops {

// With zeros at the end of each row.
inline Value with_columns(Value matrix, const Dim& columns) {
  if (always_equal(matrix.size(1), columns)) return matrix;
  const TensorType rest{matrix.dtype(), {matrix.size(0), columns - matrix.size(1)}};
  return concat({matrix, full(matrix.builder(), rest, 0)}, 1);
}

// The last block of the weight may reach past the input's features.
inline Value quantized_linear(const Call& call, Value input, const QuantizedWeight& weight,
                              std::optional<Value> bias, bool may_round) {
  const Value sums =
      quantized_matmul(with_columns(as_rows(input, 1), weight.columns()), weight, may_round);
  return reshape(bias ? sums + cast(*bias, DType::Float32) : sums, call.result().shape);
}

inline Value dequantize_by_table(Value codes, Value levels, Value scales, int64_t block,
                                 std::optional<Value> offset) {
  const Dim blocks = scales.numel();
  const Value padded = with_columns(reshape(codes, {1, codes.numel()}), blocks * block);
  const Value values = gather(levels, cast(reshape(padded, {blocks, block}), DType::Int64), 0) *
                       reshape(scales, {blocks, 1});
  const Value shifted = offset ? values + reshape(*offset, {}) : values;
  return reshape(narrow(flatten(shifted), 0, 0, codes.numel()), codes.shape());
}

}  // namespace torch_ort::aten_ops
