#include <ATen/Context.h>

#include "backend/device/autocast.h"
#include "backend/device/collectives.h"
#include "backend/device/hooks.h"
#include "backend/ops/sparse.h"
#include "backend/torch_ort.h"

namespace torch_ort {

void claim() {
  static const bool claimed = [] {
    c10::register_privateuse1_backend("ort");
    backend::register_hooks();
    // Until then, PyTorch takes no memory to be pinned.
    at::globalContext().lazyInitDevice(c10::kPrivateUse1);
    backend::register_collectives();
    backend::bypass_autocast();
    backend::register_sparse_kernels();
    return true;
  }();
  static_cast<void>(claimed);
}

}  // namespace torch_ort
