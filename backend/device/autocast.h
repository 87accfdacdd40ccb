#pragma once

namespace torch_ort::backend {

// Lets the ops of PyTorch that autocast leaves alone pass it at no cost.
void bypass_autocast();

}  // namespace torch_ort::backend
