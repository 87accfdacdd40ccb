#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "runtime/cuda/device/disk_cache.h"
#include "runtime/cuda/device/driver.h"
#include "runtime/support/lru_cache.h"

namespace torch_ort::runtime::cuda {

using Kernels = std::vector<std::shared_ptr<const Kernel>>;

// Finds kernels by their source: in memory, then on disk, and else by compiling them in parallel.
class KernelCache {
 public:
  // The driver loads what the first compiler makes. Any others only have to succeed.
  KernelCache(Driver& driver, std::vector<Compiler> compilers, const std::filesystem::path& folder);

  // The sources are distinct.
  Kernels get(const std::vector<std::string>& sources);

 private:
  std::filesystem::path build(const std::string& source);

  Driver& driver_;
  std::vector<Compiler> compilers_;
  DiskCache disk_;
  LruCache<std::string, std::shared_ptr<const Kernel>> loaded_;
};

}  // namespace torch_ort::runtime::cuda
