#pragma once

#include <chrono>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <span>
#include <string_view>

namespace torch_ort::runtime::cpu {

// The times of every run's steps, in Chrome's trace format, named as ONNX Runtime names its own.
// The file is whole after each run.
class Trace {
 public:
  using Clock = std::chrono::steady_clock;

  struct Event {
    std::string_view op;
    Clock::time_point start;
    Clock::time_point end;
  };

  explicit Trace(const std::filesystem::path& folder);

  void add(int64_t plan, std::span<const Event> steps);

 private:
  std::mutex mutex_;
  std::ofstream file_;
  const Clock::time_point start_ = Clock::now();
  bool is_empty_ = true;
};

}  // namespace torch_ort::runtime::cpu
