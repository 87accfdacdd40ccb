#pragma once

#include <cstdint>

namespace torch_ort::aten_ops {

// PyTorch packs int4 weights for this processor in blocks of this many rows. It is 0 where PyTorch
// has no vector kernel for them.
int64_t cpu_int4_block();

}  // namespace torch_ort::aten_ops
