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

using Work = std::function<void(bool is_capturing)>;

// Work that can be done again, at the same addresses.
class Capture {
 public:
  virtual ~Capture() = default;
  virtual void replay() = 0;
};

// All that differs between a GPU and its emulation on the host. One thread uses it at a time.
class Driver {
 public:
  virtual ~Driver() = default;
  // Such as "sm_90", or "host".
  virtual std::string architecture() const = 0;
  virtual std::shared_ptr<const Kernel> load(const std::filesystem::path& binary) = 0;
  // Makes what follows wait for the previous run, which may have been on another stream.
  virtual void begin_run() = 0;
  // The work is done even if there is no memory for a capture, in which case this returns null.
  virtual std::unique_ptr<Capture> run_and_capture(Work work) = 0;
};

std::unique_ptr<Driver> make_host_driver();
// Loads the library that gpu_driver.cpp is built into.
std::unique_ptr<Driver> make_gpu_driver(int gpu);

}  // namespace torch_ort::runtime::cuda
