#include "runtime/checkpoint/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <system_error>

namespace torch_ort::checkpoint {

namespace fs = std::filesystem;

template <class Result>
Result File::checked(Result result) const {
  if (result < 0) throw std::system_error(errno, std::generic_category(), path_.string());
  return result;
}

File::File(fs::path path, int flags)
    : path_(std::move(path)), descriptor_(checked(open(path_.c_str(), flags | O_CLOEXEC, 0666))) {}

File::~File() { close(descriptor_); }

uint64_t File::size() const { return checked(lseek(descriptor_, 0, SEEK_END)); }

void File::read(uint64_t offset, std::span<char> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = checked(pread(descriptor_, bytes.data(), bytes.size(), offset));
    if (count == 0) throw std::invalid_argument(path_.string() + " is truncated");
    bytes = bytes.subspan(count);
    offset += count;
  }
}

void File::append(std::string_view bytes) const {
  while (!bytes.empty())
    bytes.remove_prefix(checked(write(descriptor_, bytes.data(), bytes.size())));
}

void File::sync() const { checked(fsync(descriptor_)); }

bool File::take_over() const {
  checked(flock(descriptor_, LOCK_EX));
  struct stat opened{};
  struct stat named{};
  checked(fstat(descriptor_, &opened));
  if (stat(path_.c_str(), &named) != 0 || named.st_ino != opened.st_ino) return false;
  checked(ftruncate(descriptor_, 0));
  return true;
}

Replacement::Replacement(const fs::path& path) : target_(fs::weakly_canonical(fs::absolute(path))) {
  do {
    draft_.emplace(fs::path(target_).concat(".partial"), O_WRONLY | O_CREAT | O_NOFOLLOW);
  } while (!draft_->take_over());
}

Replacement::~Replacement() {
  if (draft_) unlink(draft_->path().c_str());
}

void Replacement::commit() {
  if (fs::is_regular_file(target_))
    fs::permissions(draft_->path(), fs::status(target_).permissions());
  draft_->sync();
  fs::rename(draft_->path(), target_);
  draft_.reset();
  File(target_.parent_path(), O_RDONLY | O_DIRECTORY).sync();
}

void replace_file(const fs::path& path, std::string_view bytes) {
  if (fs::is_other(path)) return File(path, O_WRONLY).append(bytes);
  Replacement replacement(path);
  replacement.draft().append(bytes);
  replacement.commit();
}

}  // namespace torch_ort::checkpoint
