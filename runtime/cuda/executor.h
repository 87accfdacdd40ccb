#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "runtime/executor.h"

namespace torch_ort::runtime::cuda {

std::unique_ptr<Executor> make_gpu_executor(int gpu, const std::filesystem::path& cache_dir);

// The same plans and kernel source, compiled by the host's compiler and run in host memory. Given
// an architecture such as "sm_90", it also has NVRTC compile every kernel, to prove that it can.
std::unique_ptr<Executor> make_host_executor(const std::string& nvrtc_architecture,
                                             const std::filesystem::path& cache_dir);

}  // namespace torch_ort::runtime::cuda
