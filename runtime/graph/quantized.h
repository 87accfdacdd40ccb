#pragma once

// The product with a quantized weight, and the convolution of integers.

#include <optional>
#include <string>

#include "runtime/graph/builder.h"
#include "runtime/graph/code_format.h"

namespace torch_ort::graph {

// A matrix of N rows. Its codes are (N, bytes), and its scales and zeros are (N, blocks).
struct QuantizedWeight {
  Value codes;
  Value scales;
  std::optional<Value> zeros;
  std::string format;
  int64_t block;  // how many codes share a scale, or 0 for a whole row

  const CodeFormat& coding() const { return *find_format(format); }
  Dim columns() const { return codes.size(1) * (8 / coding().bits); }
};

// In float32.
Value dequantize(const QuantizedWeight& weight);

// x @ weight.T, in float32. If it `may_round`, an executor may round `x` to int8, with a scale for
// each block of a row, and multiply in integers.
Value quantized_matmul(Value x, const QuantizedWeight& weight, bool may_round);

// The exact convolution of `x - zero` with int8 filters, in int32. `x` is uint8, and `zero` is one
// uint8. The attributes are those of a Conv with one group.
Value int_conv(Value x, Value weight, Value zero, Shape shape, Attributes attributes);

// The result of a node of either function, in simpler ops.
Value quantized_body(const Node& node, const Values& inputs);

}  // namespace torch_ort::graph
