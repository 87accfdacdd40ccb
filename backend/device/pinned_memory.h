#pragma once

// With a GPU, pinned memory is CUDA's. Without one it is ordinary memory that is known to be
// pinned, since PyTorch's own code asserts that.

#include <c10/core/Allocator.h>

namespace torch_ort::backend {

c10::Allocator* pinned_allocator();
bool is_pinned(const void* data);

}  // namespace torch_ort::backend
