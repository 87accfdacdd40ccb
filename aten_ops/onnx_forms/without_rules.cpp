#include "aten_ops/onnx_forms/form.h"

namespace torch_ort::aten_ops {

Values form_without_rule(std::string_view op, const Values& tensors, const TensorTypes& results) {
  const TensorType& result = results[0];
  if (op == "aten::nonzero") {
    const TensorType rows{DType::Int64, {result.shape[1], result.shape[0]}};
    return {swap_axes(onnx_op("NonZero", {cast(tensors[0], DType::Bool)}, rows), 0, 1)};
  }
  const bool is_whole = result.dtype == DType::Int32 || result.dtype == DType::Int64;
  if ((op == "aten::mm" || op == "aten::bmm") && is_whole) return {matmul(tensors[0], tensors[1])};
  if (op == "aten::_linalg_det" && result.dtype == DType::Float32 && tensors[0].numel() != 0)
    return {onnx_op("Det", {tensors[0]}, result)};
  return {};
}

}  // namespace torch_ort::aten_ops
