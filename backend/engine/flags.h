#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <optional>
#include <span>

namespace torch_ort::backend {

// The flags of some checks, on their way to the host. Looking at them waits for the work that was
// issued before they were sent, and for none that came after.
class Flags {
 public:
  explicit Flags(const c10::Storage& memory);

  std::span<const uint8_t> bytes() const;
  bool are_clear() const;

 private:
  at::Tensor host_;
  std::optional<c10::Event> copied_;
};

}  // namespace torch_ort::backend
