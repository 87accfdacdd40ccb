#include "backend/engine/difference.h"

#include <ATen/ops/isclose.h>

#include "runtime/aten/memory.h"

namespace torch_ort::backend {
namespace {

// Relative to the largest finite value of a tensor, and generous: sums are taken in other orders.
double tolerance(at::ScalarType dtype) {
  if (dtype == at::kDouble) return 1e-7;
  return dtype == at::kFloat ? 1e-3 : 5e-2;
}

}  // namespace

std::optional<std::string> describe_difference(const at::Tensor& actual, const at::Tensor& expected,
                                               std::string_view reference) {
  if (expected.numel() == 0) return std::nullopt;
  const runtime::PlainDispatch plain;
  double allowed = 0;
  if (expected.is_floating_point()) {
    const auto largest = expected.abs().nan_to_num(0, 0).max().item<double>();
    // A sum that should be 0 is all rounding error, so there is a floor.
    allowed = tolerance(expected.scalar_type()) * std::max(largest, 0.01);
  }
  const at::Tensor wrong =
      (expected.is_floating_point() ? at::isclose(actual, expected, 0, allowed, /*equal_nan=*/true)
                                    : actual.eq(expected))
          .logical_not();
  if (!wrong.any().item<bool>()) return std::nullopt;
  return c10::str(wrong.sum().item<int64_t>(), " of ", wrong.numel(), " elements, the first being ",
                  actual.masked_select(wrong)[0].item<double>(), " where ", reference, " has ",
                  expected.masked_select(wrong)[0].item<double>());
}

}  // namespace torch_ort::backend
