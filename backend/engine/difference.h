#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <string_view>

namespace torch_ort::backend {

// How `actual` differs by more than rounding from `expected`, which `reference` computed, if it
// does.
std::optional<std::string> describe_difference(const at::Tensor& actual, const at::Tensor& expected,
                                               std::string_view reference = "PyTorch");

}  // namespace torch_ort::backend
