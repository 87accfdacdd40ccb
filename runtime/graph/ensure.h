#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

namespace torch_ort {

// A broken invariant. Misuse is reported with other exception types, so this one is always a bug.
[[noreturn]] inline void internal_error(std::string_view what) {
  throw std::logic_error("torch_ort internal error (please report it): " + std::string(what));
}

inline void ensure(bool holds, std::string_view what) {
  if (!holds) internal_error(what);
}

}  // namespace torch_ort
