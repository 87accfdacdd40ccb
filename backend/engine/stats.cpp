#include "backend/engine/stats.h"

#include <array>
#include <mutex>
#include <set>

#include "backend/engine/explanation.h"
#include "backend/engine/settings.h"
#include "backend/torch_ort.h"
#include "runtime/counters.h"

namespace torch_ort {
namespace {

using runtime::Counters;

constexpr std::array kCounters{
    std::pair{"ops_recorded", &Counters::ops_recorded},
    std::pair{"calls_replayed", &Counters::calls_replayed},
    std::pair{"graphs_run", &Counters::graphs_run},
    std::pair{"graphs_lowered", &Counters::graphs_lowered},
    std::pair{"graphs_bound", &Counters::graphs_bound},
    std::pair{"graphs_compiled", &Counters::graphs_compiled},
    std::pair{"graphs_specialized", &Counters::graphs_specialized},
    std::pair{"graphs_replayed", &Counters::graphs_replayed},
    std::pair{"launches_updated", &Counters::launches_updated},
    std::pair{"kernels_compiled", &Counters::kernels_compiled},
    std::pair{"kernel_launches", &Counters::kernel_launches},
    std::pair{"kernel_bytes", &Counters::kernel_bytes},
    std::pair{"library_calls", &Counters::library_calls},
    std::pair{"library_bytes", &Counters::library_bytes},
    std::pair{"library_flops", &Counters::library_flops},
    std::pair{"copied_bytes", &Counters::copied_bytes},
};

struct Fallbacks {
  std::mutex mutex;
  std::map<std::string, int64_t> counts;
  std::set<std::string> warned;
};

Fallbacks& fallbacks() {
  static Fallbacks instance;
  return instance;
}

}  // namespace

Stats stats() {
  Stats result;
  for (const auto& [name, counter] : kCounters)
    result.counters[name] = runtime::counters().*counter;
  const std::lock_guard lock(fallbacks().mutex);
  result.fallbacks = fallbacks().counts;
  return result;
}

void reset_stats() {
  for (const auto& [name, counter] : kCounters) runtime::counters().*counter = 0;
  const std::lock_guard lock(fallbacks().mutex);
  fallbacks().counts.clear();
}

void backend::check_fallback_allowed(const std::string& op) {
  TORCH_CHECK(!settings().strict, op,
              " has no lowering to ONNX for these arguments, and TORCH_ORT_STRICT=1 forbids "
              "falling back to PyTorch");
}

void backend::count_fallback(const std::string& op) {
  explanation::add_fallback(op);
  std::unique_lock lock(fallbacks().mutex);
  ++fallbacks().counts[op];
  const bool is_first = fallbacks().warned.insert(op).second;
  lock.unlock();
  if (is_first) {
    TORCH_WARN("torch_ort: ", op, " has no lowering to ONNX for these arguments, so PyTorch ",
               "computes it. This warning appears once for each op.");
  }
}

}  // namespace torch_ort
