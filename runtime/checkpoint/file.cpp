#include "runtime/checkpoint/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <system_error>

namespace torch_ort::checkpoint {

namespace {

namespace fs = std::filesystem;

// The system would take the path to end there, and so name another file.
const fs::path& without_nul(const fs::path& path) {
  if (path.native().find('\0') == std::string::npos) return path;
  throw std::invalid_argument("a path cannot have an embedded null byte");
}

// Also follows a link to a file that does not exist yet.
fs::path resolved(const fs::path& given) {
  constexpr int kMostLinks = 40;
  fs::path path = fs::weakly_canonical(fs::absolute(without_nul(given)));
  for (int links = 0; fs::is_symlink(path); ++links) {
    if (links == kMostLinks)
      throw std::system_error(ELOOP, std::generic_category(), given.string());
    path = fs::weakly_canonical(path.parent_path() / fs::read_symlink(path));
  }
  return path;
}

}  // namespace

template <class Result>
Result File::checked(Result result) const {
  if (result < 0) throw std::system_error(errno, std::generic_category(), path_.string());
  return result;
}

File::File(fs::path path, int flags)
    : path_(std::move(path)),
      descriptor_(checked(open(without_nul(path_).c_str(), flags | O_CLOEXEC, 0666))) {}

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

Replacement::Replacement(const fs::path& path) : target_(resolved(path)) {
  do {
    draft_.emplace(fs::path(target_).concat(".partial"), O_WRONLY | O_CREAT | O_NOFOLLOW);
  } while (!draft_->take_over());
  // A private file's draft is private too, from before it has any contents.
  if (fs::is_regular_file(target_)) {
    fs::permissions(draft_->path(), fs::status(target_).permissions() | fs::perms::owner_read |
                                        fs::perms::owner_write);
  }
}

Replacement::~Replacement() {
  if (draft_) unlink(draft_->path().c_str());
}

void Replacement::commit(bool syncs) {
  if (fs::is_regular_file(target_))
    fs::permissions(draft_->path(), fs::status(target_).permissions());
  if (syncs) draft_->sync();
  fs::rename(draft_->path(), target_);
  draft_.reset();
  if (syncs) File(target_.parent_path(), O_RDONLY | O_DIRECTORY).sync();
}

void replace_file(const fs::path& path, std::string_view bytes, bool syncs) {
  if (fs::is_other(path)) return File(path, O_WRONLY).append(bytes);
  Replacement replacement(path);
  replacement.draft().append(bytes);
  replacement.commit(syncs);
}

}  // namespace torch_ort::checkpoint
