#pragma once

// What a kernel will return, found out before its operands have values.
//
// For one of ATen's ops, the kernel itself is tried on tensors of ones, which are shrunk if they
// are large. Unlike a meta function, such a trial gives this device's strides, finds all that is
// wrong with the arguments, and needs no Python. The meta function answers for other libraries'
// ops, for operands that may be indices, and for large calls that cannot be shrunk.

#include <optional>
#include <vector>

#include "backend/ops/kernel_operator.h"

namespace torch_ort::backend {

struct ForecastResult {
  at::ScalarType dtype = at::ScalarType::Undefined;  // for a result that was not asked for
  at::DimVector sizes;
  at::DimVector strides;
};

using Forecast = std::vector<ForecastResult>;

// Nothing if the call raises or warns, resizes a tensor that has elements, or has results whose
// sizes depend on values. Each thread remembers its latest answers. This may call into Python.
std::optional<Forecast> forecast_results(const KernelOperator& op, aten_ops::Arguments arguments,
                                         c10::Device device);

}  // namespace torch_ort::backend
