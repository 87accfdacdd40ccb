#pragma once

namespace torch_ort::backend {

// What PyTorch asks of an accelerator once its name is claimed.
void register_hooks();

}  // namespace torch_ort::backend
