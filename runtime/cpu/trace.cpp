#include "runtime/cpu/trace.h"

#include <c10/util/Exception.h>
#include <fmt/format.h>
#include <unistd.h>

#include <atomic>
#include <iterator>
#include <utility>

namespace torch_ort::runtime::cpu {

Trace::Trace(const std::filesystem::path& folder) {
  static std::atomic<int> traces = 0;
  std::filesystem::create_directories(folder);
  const auto path = folder / c10::str("onnxruntime_cpu_", getpid(), "_", traces++, ".json");
  file_.open(path);
  file_ << "[\n]" << std::flush;
  TORCH_CHECK(file_.good(), "cannot write the profile ", path);
}

void Trace::add(int64_t plan, std::span<const Event> steps) {
  using Microseconds = std::chrono::duration<double, std::micro>;
  const std::string source = fmt::format(R"("pid": {}, "tid": {})", getpid(), gettid());
  const std::lock_guard lock(mutex_);
  std::string text;
  for (size_t step = 0; step < steps.size(); ++step) {
    const auto& [op, start, end] = steps[step];
    fmt::format_to(std::back_inserter(text),
                   R"({}{{"cat": "Node", "ph": "X", {}, "ts": {}, "dur": {}, )"
                   R"("name": "plan{}_step{}_kernel_time", "args": {{"op_name": "{}"}}}})"
                   "\n",
                   std::exchange(is_empty_, false) ? "" : ",", source,
                   Microseconds(start - start_).count(), Microseconds(end - start).count(), plan,
                   step, op);
  }
  file_.seekp(-1, std::ios::end) << text << "]" << std::flush;
}

}  // namespace torch_ort::runtime::cpu
