#pragma once

#include <optional>

#include "runtime/graph/builder.h"
#include "runtime/plan/target.h"

namespace torch_ort::runtime::plan {

// Whether a product may take a value from before this cast, and widen it to float32 itself.
constexpr bool is_exact_widening(graph::DType from, graph::DType to) {
  if (to == graph::DType::Float32 && is_half(from)) return true;
  return from == graph::DType::Int8 && (is_half(to) || to == graph::DType::Float32);
}

// Whether a convolution or its gradient would make a large padded copy, several times the size of
// its images. Such a call is left to the library, which pads nothing.
bool pads_heavily(const graph::Node& node, const graph::Shape& image);

// The attribute of a product whose second operand is in panels (freezing.h).
inline constexpr std::string_view kPacked = "packed";

// Rounds the operands of float32 products and convolutions to bfloat16, where the target gains from
// that and the user has allowed it. The results stay float32.
graph::Graph narrow_products(graph::Graph graph, const Target& target);

// A rewriter, for a target whose own products read half types and int8, and sum in float32. Such a
// call is given its operands as they are stored, and leaves its bias to the body that follows:
//
//   gemm(x, bfloat16(w), b)   becomes   bfloat16(float32 matmul(x, w) + b)
std::optional<graph::Value> fit_own_product(const graph::Node& node, const graph::Values& inputs,
                                            const Target& target);

}  // namespace torch_ort::runtime::plan
