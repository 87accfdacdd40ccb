#pragma once

namespace torch_ort::backend {

// Makes torch.distributed hand the memory of "ort" tensors to a process group's cpu or cuda
// backend.
void register_collectives();

// A receive into a part of a storage goes through a copy. In a batch of NCCL's it has no work of
// its own, so whoever ends the batch waits for that, and then finishes these.
bool has_staged_receives();
void finish_staged_receives();

}  // namespace torch_ort::backend
