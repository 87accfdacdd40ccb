#pragma once

// The ops that ONNX Runtime multiplies in integers.

#include <bit>

#include "aten_ops/onnx_forms/form.h"
#include "aten_ops/rules/quantized.h"

namespace torch_ort::aten_ops {

// Each signed byte plus 128. No step is wider than a byte, so a weight is folded.
inline Value as_offset_binary(Value bytes) { return cast(bytes, DType::UInt8) + 128; }

inline Formed product_by_blocks(const Call& call, Value input, const QuantizedWeight& weight,
                                std::optional<Value> bias, bool may_round) {
  constexpr int64_t kBlockOfWholeRows = 64;
  const CodeFormat& format = weight.coding();
  const int64_t block = weight.block != 0 ? weight.block : kBlockOfWholeRows;
  const bool fits =
      block >= 16 && block <= 256 && std::has_single_bit(static_cast<uint64_t>(block));
  if (!fits || weight.zeros || !format.has_integer_levels) return {};
  const DType dtype = input.dtype() == DType::Float16 ? DType::Float16 : DType::Float32;
  const int64_t rows = weight.codes.size(0).number();
  const int64_t columns = input.size(-1).number();
  const int64_t blocks = (columns + block - 1) / block;
  const int64_t bytes = block * format.bits / 8;
  const Value codes =
      format.is_signed ? as_offset_binary(weight.codes) : cast(weight.codes, DType::UInt8);
  const Value product = onnx_op(
      "com.microsoft.MatMulNBits",
      {cast(input, dtype), reshape(with_columns(codes, blocks * bytes), {rows, blocks, bytes}),
       expand(cast(weight.scales, dtype), {rows, blocks})},
      {dtype, call.result().shape},
      {{"K", columns},
       {"N", rows},
       {"bits", format.bits},
       {"block_size", block},
       {"accuracy_level", int64_t{may_round ? 4 : 0}}});
  return cast(bias ? product + cast(*bias, dtype) : product, input.dtype());
}

// Every release of ONNX Runtime has this op for unsigned filters.
inline Formed convolution_of_integers(const Call& call, Value input, Value weight, Value zero,
                                      Attributes attributes) {
  const Value center = call.builder().constant(DType::UInt8, 128);
  return onnx_op("ConvInteger", {input, as_offset_binary(weight), reshape(zero, {}), center},
                 call.result(), std::move(attributes));
}

}  // namespace torch_ort::aten_ops
