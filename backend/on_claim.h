#pragma once

// PyTorch has one slot for an outside device, and another library may want it. So kernels for that
// slot are registered by claim(), and not when this library is loaded.

#include <torch/library.h>

#include <vector>

namespace torch_ort::backend {

struct DeferredKernels {
  const char* space;
  c10::DispatchKey key;
  void (*add)(torch::Library& library);
};

inline std::vector<DeferredKernels>& deferred_kernels() {
  static std::vector<DeferredKernels> all;
  return all;
}

inline bool defer(DeferredKernels kernels) {
  deferred_kernels().push_back(kernels);
  return true;
}

}  // namespace torch_ort::backend

// Used like TORCH_LIBRARY_IMPL, at most once in a file for each namespace and key.
#define IMPL_ON_CLAIM(space, key, library)                         \
  void add_##key##_##space(torch::Library&);                       \
  [[maybe_unused]] const bool deferred_##key##_##space =           \
      defer({#space, c10::DispatchKey::key, add_##key##_##space}); \
  void add_##key##_##space(torch::Library&(library))
