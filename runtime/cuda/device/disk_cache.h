#pragma once

#include <atomic>
#include <filesystem>
#include <string>

#include "runtime/cuda/device/compiler.h"

namespace torch_ort::runtime::cuda {

// Compiled kernels, which a user's processes share. They are code that will be run, so they are in
// a folder that no one else can write. Where there can be none, a temporary one takes its place.
class DiskCache {
 public:
  static constexpr size_t kCapacity = 16384;

  struct Binary {
    std::filesystem::path path;
    bool is_new;
  };

  explicit DiskCache(const std::filesystem::path& root, size_t capacity = kCapacity);
  DiskCache(const DiskCache&) = delete;
  DiskCache& operator=(const DiskCache&) = delete;

  // Any thread may call it.
  Binary get(const std::string& source, const Compiler& compiler);

 private:
  void evict() const;

  const size_t capacity_;
  std::filesystem::path stored_;    // empty if it is not private
  std::filesystem::path writable_;  // the same, if it can be written
  std::atomic<size_t> added_ = 0;
};

}  // namespace torch_ort::runtime::cuda
