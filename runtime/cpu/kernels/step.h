#pragma once

#include <span>
#include <string_view>

#include "runtime/plan/target.h"

namespace torch_ort::runtime::cpu {

// What the CPU executor makes of a fused body, or of a call that it takes from ATen.
class Step : public plan::Routine {
 public:
  // `sizes` are the values of the plan's, and `addresses` those of its buffers.
  virtual void run(std::span<const int64_t> sizes, std::span<const int64_t> addresses) const = 0;
  virtual std::string_view name() const = 0;
  virtual size_t bytes_held() const = 0;
};

}  // namespace torch_ort::runtime::cpu
