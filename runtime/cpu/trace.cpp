#include "runtime/cpu/trace.h"

#include <c10/util/Exception.h>
#include <unistd.h>

#include <atomic>
#include <iomanip>
#include <utility>

namespace torch_ort::runtime::cpu {

Trace::Trace(const std::filesystem::path& folder) {
  static std::atomic<int> traces = 0;
  std::filesystem::create_directories(folder);
  const auto path = folder / c10::str("onnxruntime_cpu_", getpid(), "_", traces++, ".json");
  file_.open(path);
  file_ << std::fixed << std::setprecision(3) << "[\n]" << std::flush;
  TORCH_CHECK(file_.good(), "cannot write the profile ", path);
}

void Trace::add(int64_t plan, std::span<const Event> steps) {
  using Microseconds = std::chrono::duration<double, std::micro>;
  const std::lock_guard lock(mutex_);
  file_.seekp(-1, std::ios::end);
  for (size_t step = 0; step < steps.size(); ++step) {
    const auto& [op, start, end] = steps[step];
    file_ << (std::exchange(is_empty_, false) ? "" : ",") << R"({"cat": "Node", "ph": "X", "pid": )"
          << getpid() << R"(, "tid": )" << gettid() << R"(, "ts": )"
          << Microseconds(start - start_).count() << R"(, "dur": )"
          << Microseconds(end - start).count() << R"(, "name": "plan)" << plan << "_step" << step
          << R"(_kernel_time", "args": {"op_name": ")" << op << "\"}}\n";
  }
  file_ << "]" << std::flush;
}

}  // namespace torch_ort::runtime::cpu
