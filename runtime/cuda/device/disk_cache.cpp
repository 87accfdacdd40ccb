#include "runtime/cuda/device/disk_cache.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <random>
#include <vector>

#include "runtime/checkpoint/file.h"
#include "runtime/cuda/device/files.h"

namespace torch_ort::runtime::cuda {
namespace {

namespace fs = std::filesystem;

size_t hash_of(const std::string& text) { return std::hash<std::string>()(text); }

// What is kept beside a binary: the text that it came from, and a checksum of the binary.
std::string record_of(const std::string& text, const fs::path& binary) {
  return fmt::format("{}// binary {:016x}\n", text, hash_of(read_file(binary)));
}

bool is_private(const fs::path& folder) {
  struct stat status{};
  return lstat(folder.c_str(), &status) == 0 && S_ISDIR(status.st_mode) &&
         status.st_uid == geteuid() && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

struct TemporaryFolder {
  TemporaryFolder() : path(fs::temp_directory_path() / "torch_ort-XXXXXX") {
    if (mkdtemp(path.data()) == nullptr)
      throw std::system_error(errno, std::generic_category(), path);
  }

  ~TemporaryFolder() {
    std::error_code ignored;
    if (getpid() == owner) fs::remove_all(path, ignored);
  }

  std::string path;
  pid_t owner = getpid();
};

}  // namespace

DiskCache::DiskCache(const fs::path& root, size_t capacity) : capacity_(capacity) {
  const fs::path folder = root / fmt::format("kernels-{}", geteuid());
  std::error_code ignored;
  fs::create_directories(root, ignored);
  mkdir(folder.c_str(), S_IRWXU);
  if (is_private(folder)) stored_ = folder;
  if (!stored_.empty() && faccessat(AT_FDCWD, folder.c_str(), W_OK, AT_EACCESS) == 0) {
    writable_ = folder;
    return;
  }
  static const TemporaryFolder temporary;
  writable_ = temporary.path;
  fmt::print(stderr,
             "torch_ort: new kernels will not be kept, because {} is not a folder that only you "
             "can write. TORCH_ORT_CACHE_DIR chooses another.\n",
             folder.string());
}

DiskCache::Binary DiskCache::get(const std::string& source, const Compiler& compiler) {
  const std::string text = compiler.preamble + source;
  const std::string name = fmt::format("{:016x}", hash_of(text));
  for (const fs::path& folder : {stored_, writable_}) {
    const fs::path binary = folder / (name + ".bin");
    if (folder.empty() || read_file(folder / (name + ".cu")) != record_of(text, binary)) continue;
    utimensat(AT_FDCWD, binary.c_str(), nullptr, 0);  // so that it is evicted last
    return {binary, false};
  }

  if (added_++ % (capacity_ / 16 + 1) == 0) evict();
  fs::create_directories(writable_.parent_path());
  mkdir(writable_.c_str(), S_IRWXU);  // it may have been deleted
  const fs::path binary = writable_ / (name + ".bin");
  const fs::path output = writable_ / fmt::format("{}.{:x}.tmp", name, std::random_device()());
  compiler.compile(text, output);
  // The checksum shows what a power cut has damaged, so nothing waits for the disk.
  checkpoint::replace_file(binary, read_file(output), /*syncs=*/false);
  checkpoint::replace_file(writable_ / (name + ".cu"), record_of(text, output), /*syncs=*/false);
  fs::remove(output);
  return {binary, true};
}

// Leaves room for what is added until the next call. Drafts that were abandoned age and go too.
void DiskCache::evict() const {
  std::error_code ignored;  // another process may be evicting as well
  std::vector<std::pair<fs::file_time_type, fs::path>> files;
  for (const auto& file : fs::directory_iterator(writable_, ignored)) {
    if (file.path().extension() != ".cu") files.emplace_back(file.last_write_time(ignored), file);
  }
  std::ranges::sort(files, std::greater());
  for (size_t i = capacity_ - (capacity_ / 16 + 1); i < files.size(); ++i) {
    fs::remove(files[i].second, ignored);
    fs::remove(files[i].second.replace_extension(".cu"), ignored);
  }
}

}  // namespace torch_ort::runtime::cuda
