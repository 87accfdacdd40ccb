#include <ATen/Context.h>

#include "backend/device/allocator.h"
#include "backend/device/autocast.h"
#include "backend/device/collectives.h"
#include "backend/device/guard.h"
#include "backend/device/hooks.h"
#include "backend/on_claim.h"
#include "backend/ops/tensor_parts.h"
#include "backend/replay/accelerator_graph.h"
#include "backend/torch_ort.h"

namespace torch_ort {

void claim() {
  static const bool claimed = [] {
    backend::register_guard();
    backend::register_allocator();
    c10::register_privateuse1_backend("ort");
    for (const auto& [space, key, add] : backend::deferred_kernels()) {
      add(*new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__));
    }
    backend::register_hooks();
    // Until then, PyTorch takes no memory to be pinned.
    at::globalContext().lazyInitDevice(c10::kPrivateUse1);
    backend::register_collectives();
    backend::bypass_autocast();
    backend::register_kernels_for_parts();
    backend::register_graphs();
    return true;
  }();
  static_cast<void>(claimed);
}

}  // namespace torch_ort
