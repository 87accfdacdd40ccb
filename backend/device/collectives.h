#pragma once

namespace torch_ort::backend {

// Makes torch.distributed hand the memory of "ort" tensors to a process group's cpu or cuda
// backend.
void register_collectives();

}  // namespace torch_ort::backend
