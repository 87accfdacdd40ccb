#pragma once

#include <string>

namespace torch_ort::backend {

// Raises under TORCH_ORT_STRICT. Call it before PyTorch computes an op that was not lowered.
void check_fallback_allowed(const std::string& op);
// Call it afterwards. It warns the first time for each op.
void count_fallback(const std::string& op);

}  // namespace torch_ort::backend
