#include "runtime/cuda/device/kernel_cache.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <thread>

#include "runtime/counters.h"
#include "runtime/cuda/device/files.h"

namespace torch_ort::runtime::cuda {
namespace {

namespace fs = std::filesystem;

constexpr size_t kLoadedKernels = 4096;

size_t hash_of(const std::string& text) { return std::hash<std::string>()(text); }

// What is kept beside a binary: the text that it came from, and a checksum of the binary.
std::string record_of(const std::string& text, const fs::path& binary) {
  return fmt::format("{}// binary {:016x}\n", text, hash_of(read_file(binary)));
}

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

// It holds code that this process will run, so only its user may write there.
void create_private_folder(const fs::path& folder) {
  std::error_code error;
  if (fs::create_directories(folder, error)) fs::permissions(folder, fs::perms::owner_all, error);
  if (error) {
    throw std::runtime_error(
        fmt::format("the kernel cache {} cannot be created ({}); set "
                    "TORCH_ORT_CACHE_DIR to a folder that you can write",
                    folder.string(), error.message()));
  }
}

}  // namespace

KernelCache::KernelCache(Driver& driver, std::vector<Compiler> compilers, fs::path folder)
    : driver_(driver),
      compilers_(std::move(compilers)),
      folder_(std::move(folder)),
      loaded_(kLoadedKernels) {}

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

  create_private_folder(folder_);
  std::vector<fs::path> binaries(missing.size());
  run_in_parallel(missing.size(), [&](size_t i) { binaries[i] = build(sources[missing[i]]); });
  for (size_t i = 0; i < missing.size(); ++i) {
    kernels[missing[i]] = loaded_.insert(sources[missing[i]], driver_.load(binaries[i]));
  }
  ++counters().graphs_compiled;
  return kernels;
}

fs::path KernelCache::build(const std::string& source) const {
  for (size_t i = 1; i < compilers_.size(); ++i) build(source, compilers_[i]);
  return build(source, compilers_.front());
}

// Files appear by renaming, so that other processes see them whole or not at all.
fs::path KernelCache::build(const std::string& source, const Compiler& compiler) const {
  const std::string text = compiler.preamble + source;
  const std::string name = fmt::format("{:016x}", hash_of(text));
  fs::path binary = folder_ / (name + ".bin");
  const fs::path record = folder_ / (name + ".cu");
  if (read_file(record) == record_of(text, binary)) return binary;

  const fs::path draft = folder_ / fmt::format("{}.{}.tmp", name, gettid());
  compiler.compile(text, draft);
  const std::string contents = record_of(text, draft);
  fs::rename(draft, binary);
  write_file(draft, contents);
  fs::rename(draft, record);
  if (&compiler == &compilers_.front()) ++counters().kernels_compiled;
  return binary;
}

}  // namespace torch_ort::runtime::cuda
