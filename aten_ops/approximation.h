#pragma once

// Functions that ONNX lacks are computed in float64 to about ten digits, which is enough for every
// narrower type.

#include <cmath>
#include <functional>
#include <numbers>
#include <utility>

#include "runtime/graph/ops.h"

namespace torch_ort::aten_ops {

inline graph::Value in_float64(graph::Value x) { return cast(x, graph::DType::Float64); }

// The polynomial that agrees with `function` at `terms` Chebyshev nodes between `low` and `high`,
// at `x`. The function must be smooth there. It is not called at the ends.
inline graph::Value approximate(graph::Value x, double low, double high, int terms,
                                const std::function<long double(long double)>& function) {
  const auto angle = [terms](int node) { return std::numbers::pi * (node + 0.5) / terms; };
  std::vector<double> coefficients(terms);
  for (int node = 0; node < terms; ++node) {
    const auto height =
        static_cast<double>(function(std::lerp(low, high, (1 + std::cos(angle(node))) / 2)));
    for (int k = 0; k < terms; ++k)
      coefficients[k] += 2 * height * std::cos(k * angle(node)) / terms;
  }
  // Clenshaw's recurrence.
  const graph::Value twice = (x - (low + high) / 2) * (4 / (high - low));
  graph::Value next = x.builder().constant(x.dtype(), coefficients.back());
  graph::Value after = x.builder().constant(x.dtype(), 0);
  for (int k = terms - 2; k > 0; --k)
    after = std::exchange(next, twice * next - after + coefficients[k]);
  return 0.5 * twice * next - after + coefficients[0] / 2;
}

}  // namespace torch_ort::aten_ops
