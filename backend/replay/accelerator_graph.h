#pragma once

namespace torch_ort::backend {

// Offers torch.accelerator.Graph, where PyTorch has it. Its contract is that of a CUDA graph: a
// capture runs nothing, and each replay reads and writes the tensors that the capture used.
void register_graphs();

}  // namespace torch_ort::backend
