#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>

namespace torch_ort::runtime::cuda {

// Grids have one axis, since only that one may be longer than 65,535.
struct Geometry {
  int64_t blocks = 0;
  int64_t threads_x = 0;
  int64_t threads_y = 0;
  int64_t shared_bytes = 0;  // 0 for a kernel without barriers
};

class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual void launch(const Geometry& geometry, std::span<const int64_t> parameters) const = 0;
};

// Issues launches and library calls.
using Work = std::function<void()>;

// Work that can be done again, at the same addresses.
class Capture {
 public:
  virtual ~Capture() = default;
  virtual void replay() = 0;

  // For later replays, gives one of the work's launches another grid, and parameters that differ by
  // `changes` from the captured ones. The launches inside library calls do not count.
  virtual void update(size_t launch, const Geometry& geometry,
                      std::span<const int64_t> changes) = 0;
};

// All that differs between a GPU and its emulation on the host. One thread at a time loads,
// captures and empties the cache, and any may call the rest.
class Driver {
 public:
  virtual ~Driver() = default;
  // Such as "sm_90", or "host".
  virtual std::string architecture() const = 0;
  virtual std::shared_ptr<const Kernel> load(const std::filesystem::path& binary) = 0;
  // Records the work without doing it. Returns null if this is no time for a capture. If the
  // capture fails it throws, and leaves the device as it was. `library_bytes` is about the most
  // that its library calls hold at once, which then stays reserved for replays. It is 0 only if
  // there are no such calls.
  virtual std::unique_ptr<Capture> capture(Work work, int64_t library_bytes) = 0;

  virtual void check_not_capturing() const {}
  virtual void synchronize() {}

  // Returns the memory of all captures, and the blocks that PyTorch's allocator has cached.
  void empty_cache() {
    ++generation_;
    release_memory();
  }
  // A capture from an earlier generation has lost its memory, and must not be replayed.
  int64_t generation() const { return generation_; }

 private:
  virtual void release_memory() {}

  int64_t generation_ = 0;
};

// What the emulation is to refuse, as a GPU does when something disturbs it.
struct Failures {
  bool captures = false;
  bool updates = false;
};

std::unique_ptr<Driver> make_host_driver(Failures failures = {});
// Loads the library that gpu_driver.cpp is built into.
std::unique_ptr<Driver> make_gpu_driver(int gpu);

}  // namespace torch_ort::runtime::cuda
