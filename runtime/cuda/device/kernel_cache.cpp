#include "runtime/cuda/device/kernel_cache.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <thread>

#include "runtime/counters.h"

namespace torch_ort::runtime::cuda {
namespace {

namespace fs = std::filesystem;

constexpr size_t kLoadedKernels = 4096;

template <class Task>
void run_in_parallel(size_t count, const Task& task) {
  std::atomic<size_t> next = 0;
  std::vector<std::future<void>> workers;
  while (workers.size() <
         std::min<size_t>(count, std::max(1U, std::thread::hardware_concurrency()))) {
    workers.push_back(std::async(std::launch::async, [&] {
      for (size_t index = next++; index < count; index = next++) task(index);
    }));
  }
  for (auto& worker : workers) worker.get();
}

}  // namespace

KernelCache::KernelCache(Driver& driver, std::vector<Compiler> compilers, const fs::path& folder)
    : driver_(driver), compilers_(std::move(compilers)), disk_(folder), loaded_(kLoadedKernels) {}

Kernels KernelCache::get(const std::vector<std::string>& sources) {
  Kernels kernels(sources.size());
  std::vector<size_t> missing;
  for (size_t i = 0; i < sources.size(); ++i) {
    if (const auto* kernel = loaded_.find(sources[i])) {
      kernels[i] = *kernel;
    } else {
      missing.push_back(i);
    }
  }
  if (missing.empty()) return kernels;

  std::vector<fs::path> binaries(missing.size());
  run_in_parallel(missing.size(), [&](size_t i) { binaries[i] = build(sources[missing[i]]); });
  for (size_t i = 0; i < missing.size(); ++i) {
    kernels[missing[i]] = loaded_.insert(sources[missing[i]], driver_.load(binaries[i]));
  }
  ++counters().graphs_compiled;
  return kernels;
}

fs::path KernelCache::build(const std::string& source) {
  for (size_t i = 1; i < compilers_.size(); ++i) disk_.get(source, compilers_[i]);
  const auto [path, is_new] = disk_.get(source, compilers_.front());
  if (is_new) ++counters().kernels_compiled;
  return path;
}

}  // namespace torch_ort::runtime::cuda
