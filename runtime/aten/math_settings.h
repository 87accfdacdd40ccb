#pragma once

// PyTorch's global settings that decide which kernel a library call gets, and how that rounds:
// TF32 and bfloat16 for float32, determinism, cuDNN's flags, reduced precision in cuBLAS, and the
// attention backends.
//
// An op on the device runs later than it was called, perhaps after a `with` block has ended. So
// these are noted at the call, travel with the op's nodes, and are put back around its library
// calls.

#include <mutex>
#include <shared_mutex>
#include <utility>
#include <vector>

#include "runtime/graph/graph.h"

namespace torch_ort::runtime {

using graph::MathSettings;

// Those that an op which is called now must run under.
MathSettings current_math_settings();

bool is_deterministic(MathSettings settings);
// Whether a float32 product, or else convolution, on the CPU may round its operands to bfloat16.
bool allows_bfloat16(MathSettings settings, bool is_convolution);

// PyTorch has no such settings for one thread, so if they differ from the present ones, they are
// changed for the whole process while this lives. torch_ort's other threads wait for that to end.
class MathSettingsGuard {
 public:
  explicit MathSettingsGuard(MathSettings wanted);
  MathSettingsGuard(const MathSettingsGuard&) = delete;
  MathSettingsGuard& operator=(const MathSettingsGuard&) = delete;
  ~MathSettingsGuard();

 private:
  std::shared_lock<std::shared_mutex> unchanged_;
  std::unique_lock<std::shared_mutex> changed_;
  std::vector<std::pair<size_t, int>> before_;  // each setting that was changed, and its value
};

}  // namespace torch_ort::runtime
