#include "runtime/cuda/kernel/code.h"

#include <fmt/format.h>

namespace torch_ort::runtime::cuda {

std::string kernel_name(std::string_view family, const std::string& source) {
  return fmt::format("ort_{}_{:06x}", family, std::hash<std::string>()(source) & 0xffffff);
}

}  // namespace torch_ort::runtime::cuda
