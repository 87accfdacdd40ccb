#pragma once

#include <ATen/core/PhiloxRNGEngine.h>

namespace torch_ort::runtime {

// A seed for one call of a PyTorch kernel, from a seed and an offset of ours.
inline uint64_t library_seed(uint64_t seed, uint64_t offset) {
  at::Philox4_32 mixer(seed, offset);
  const uint64_t high = mixer();
  return high << 32 | mixer();
}

}  // namespace torch_ort::runtime
