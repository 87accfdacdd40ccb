#pragma once

// A dry run does all that the host does for a GPU, and launches nothing. It tells what a step of a
// full-size model costs the host, on a machine that has no GPU.

#include <atomic>
#include <filesystem>
#include <memory>

#include "runtime/executor.h"

namespace torch_ort::runtime::cuda {

// From NVIDIA's data sheet for the H100 SXM, for dense products in bfloat16.
inline constexpr int64_t kH100BytesPerNanosecond = 3350;
inline constexpr int64_t kH100FlopsPerNanosecond = 989'000;

// Since the process began.
struct DryTotals {
  // Those that the host would have issued one by one, which leaves out the replayed ones.
  std::atomic<int64_t> launches;
  std::atomic<int64_t> library_calls;
  // The sum over all library calls of the longer of each one's bytes and its arithmetic on an H100.
  std::atomic<int64_t> library_nanoseconds;
  // The processor time that went into real values, which a host with a GPU does not spend.
  std::atomic<int64_t> computing_nanoseconds;
};

DryTotals& dry_totals();

// Its buffers must come from DryMemory. Programs branch on masks and positions, so `reference`
// computes the integers, bools and small floats that depend on no product, convolution or
// attention. Other small results are zeros, and large ones are left as they were.
std::unique_ptr<Executor> make_dry_executor(std::unique_ptr<Executor> reference,
                                            const std::filesystem::path& cache_dir);

}  // namespace torch_ort::runtime::cuda
