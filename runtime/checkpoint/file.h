#pragma once

// The files that checkpoints, models and kernels are kept in. A failure of the system is a
// std::system_error, and a path with a NUL a std::invalid_argument.

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string_view>

namespace torch_ort::checkpoint {

class File {
 public:
  File(std::filesystem::path path, int flags);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  const std::filesystem::path& path() const { return path_; }
  uint64_t size() const;
  void read(uint64_t offset, std::span<char> bytes) const;
  void append(std::string_view bytes) const;
  void sync() const;
  // Waits for the lock, and empties the file. Returns false if it no longer has its name by then.
  bool take_over() const;

 private:
  template <class Result>
  Result checked(Result result) const;

  std::filesystem::path path_;
  int descriptor_;
};

// Takes the place of the file at a path once it is whole and on the disk, and not before. Until
// then it is `<path>.partial`, which the next one reuses if this process is killed.
class Replacement {
 public:
  explicit Replacement(const std::filesystem::path& path);
  Replacement(const Replacement&) = delete;
  Replacement& operator=(const Replacement&) = delete;
  ~Replacement();

  const File& draft() const { return *draft_; }
  // Without `syncs`, a power cut may leave the file damaged.
  void commit(bool syncs = true);

 private:
  std::filesystem::path target_;
  std::optional<File> draft_;
};

// Through a Replacement, unless the path is that of a pipe or a device.
void replace_file(const std::filesystem::path& path, std::string_view bytes, bool syncs = true);

}  // namespace torch_ort::checkpoint
