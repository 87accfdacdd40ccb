#pragma once

#include <atomic>
#include <cstdint>

namespace torch_ort::runtime {

// What stats() reports, apart from fallbacks. docs/device.md defines each.
struct Counters {
  std::atomic<int64_t> ops_recorded;
  std::atomic<int64_t> calls_replayed;
  std::atomic<int64_t> graphs_run;
  std::atomic<int64_t> graphs_lowered;
  std::atomic<int64_t> graphs_bound;
  std::atomic<int64_t> graphs_compiled;
  std::atomic<int64_t> graphs_specialized;
  std::atomic<int64_t> graphs_replayed;
  std::atomic<int64_t> launches_updated;
  std::atomic<int64_t> kernels_compiled;
  std::atomic<int64_t> kernel_launches;
  std::atomic<int64_t> kernel_bytes;
  std::atomic<int64_t> library_calls;
  std::atomic<int64_t> library_bytes;
  std::atomic<int64_t> library_flops;
  std::atomic<int64_t> copied_bytes;
};

inline Counters& counters() {
  static Counters instance;
  return instance;
}

}  // namespace torch_ort::runtime
