#pragma once

#include <c10/util/Exception.h>

#include <stdexcept>

namespace torch_ort::backend {

// Code without PyTorch throws std::invalid_argument, which 2.16 turns into a RuntimeError.
template <class Function>
decltype(auto) with_value_errors(const Function& function) try {
  return function();
} catch (const std::invalid_argument& error) {
  C10_THROW_ERROR(ValueError, error.what());
}

}  // namespace torch_ort::backend
