#pragma once

#include <c10/util/intrusive_ptr.h>

#include <memory>

namespace torch_ort::backend {

// PyTorch 2.11 holds autograd's nodes by std::shared_ptr, and later releases by c10::intrusive_ptr.
template <class T, class... Arguments>
auto make_node(Arguments&&... arguments) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, T>) {
    return c10::make_intrusive<T>(std::forward<Arguments>(arguments)...);
  } else {
    return std::make_shared<T>(std::forward<Arguments>(arguments)...);
  }
}

}  // namespace torch_ort::backend
