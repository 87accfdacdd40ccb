#include "backend/engine/profile.h"

#include <torch/csrc/profiler/orchestration/observer.h>

#include <algorithm>
#include <mutex>
#include <optional>
#include <utility>

#include "aten_ops/operator.h"

namespace torch_ort::backend::profile {
namespace {

using Clock = std::chrono::steady_clock;

// Beyond this many rows, as when sizes keep changing, new shapes are no longer told apart.
constexpr size_t kMostRows = 1 << 16;
constexpr size_t kOpsInSummary = 5;

struct Collector {
  std::mutex mutex;
  std::optional<Clock::time_point> first_work;
  Profile profile;
};

Collector& collector() {
  static Collector instance;
  return instance;
}

thread_local Timer* innermost = nullptr;

double in_seconds(Clock::duration time) { return std::chrono::duration<double>(time).count(); }

void charge(Phase phase, Clock::time_point start, double seconds) {
  const std::lock_guard lock(collector().mutex);
  collector().first_work = std::min(collector().first_work.value_or(start), start);
  collector().profile.phases.at(static_cast<size_t>(phase)) += seconds;
}

void add_shapes(const c10::IValue& argument, OpSite& site) {
  if (argument.isList()) {
    for (const c10::IValue& item : argument.toListRef()) add_shapes(item, site);
  }
  if (!argument.isTensor()) return;
  const at::Tensor& x = argument.toTensor();
  if (!x.defined() || x.is_nested() || x.unsafeGetTensorImpl()->is_wrapped_number()) return;
  site.add_shape(graph::to_shape(x.sizes().vec()));
}

}  // namespace

bool is_torch_profiler_on() { return torch::profiler::impl::profilerEnabled(); }

std::string summarize(std::span<const aten_ops::Operator* const> ops) {
  std::map<std::string_view, int> counts;
  for (const aten_ops::Operator* op : ops) ++counts[op->name];
  std::vector<std::pair<std::string_view, int>> ranked(counts.begin(), counts.end());
  std::stable_sort(ranked.begin(), ranked.end(),
                   [](const auto& a, const auto& b) { return a.second > b.second; });
  std::vector<std::string> parts;
  for (size_t i = 0; i < std::min(ranked.size(), kOpsInSummary); ++i) {
    parts.push_back(c10::str(ranked[i].second, " ", ranked[i].first));
  }
  if (ranked.size() > kOpsInSummary) parts.emplace_back("...");
  return c10::str(ops.size(), ops.size() == 1 ? " op (" : " ops (", c10::Join(", ", parts), ")");
}

void start() {
  const std::lock_guard lock(collector().mutex);
  TORCH_CHECK(!is_started.exchange(true), "a profile is already being taken");
  collector().first_work.reset();
  collector().profile = {};
}

Profile stop() {
  const std::lock_guard lock(collector().mutex);
  is_started = false;
  const Clock::time_point now = Clock::now();
  collector().profile.seconds = in_seconds(now - collector().first_work.value_or(now));
  return std::exchange(collector().profile, {});
}

void add(Key key, Amounts amounts) {
  const std::lock_guard lock(collector().mutex);
  auto& rows = collector().profile.rows;
  if (rows.size() >= kMostRows && !rows.contains(key)) key.shapes.clear();
  Amounts& total = rows.try_emplace(std::move(key), Amounts{.calls = 0}).first->second;
  total.calls += amounts.calls;
  total.seconds += amounts.seconds;
  total.flops += amounts.flops;
  total.copied_bytes += amounts.copied_bytes;
  total.fused.merge(amounts.fused);
}

double Timer::seconds() const {
  return is_running_ ? in_seconds(Clock::now() - start_ - nested_) : 0;
}

void Timer::begin() {
  is_running_ = true;
  outer_ = std::exchange(innermost, this);
  start_ = Clock::now();
}

void Timer::end() {
  const Clock::duration whole = Clock::now() - start_;
  innermost = outer_;
  if (outer_ != nullptr) outer_->nested_ += whole;
  charge(phase_, start_, in_seconds(whole - nested_));
}

OpSite site_of(std::string user_line, c10::ArrayRef<c10::IValue> arguments,
               std::span<const at::Tensor> results) {
  const Timer timer(Phase::Profiling);
  OpSite site = site_of_call(std::move(user_line));
  for (const c10::IValue& argument : arguments) add_shapes(argument, site);
  if (site.shapes.empty() && !results.empty()) add_shapes(results.front(), site);
  return site;
}

void add_fallback(const std::string& op, std::string line, std::vector<graph::Ints> shapes,
                  double seconds) {
  add({std::move(line), is_in_backward(), Kind::Fallback, without_overload(op), std::move(shapes)},
      {.seconds = seconds});
  const auto time = std::chrono::duration<double>(seconds);
  charge(Phase::Fallbacks, Clock::now() - std::chrono::duration_cast<Clock::duration>(time),
         seconds);
}

void time_call(const Engine& engine, Kind kind, const std::string& op,
               c10::ArrayRef<c10::IValue> arguments, c10::function_ref<void()> work) {
  const Timer overhead(Phase::Profiling);
  OpSite site = site_of(find_user_line(), arguments);
  Key key{std::move(site.line), site.is_backward, kind, without_overload(op)};
  for (const graph::Shape& shape : site.shapes) key.shapes.push_back(graph::to_ints(shape));
  Amounts amounts;
  Phase phase = Phase::Fallbacks;
  if (kind != Kind::Fallback) {
    amounts.copied_bytes = static_cast<int64_t>(arguments.front().toTensor().nbytes());
    phase = kind == Kind::Transfer ? Phase::Transfers : Phase::Steps;
  }
  {
    const Timer timer(phase);
    work();
    engine.executor->synchronize();
    amounts.seconds = timer.seconds();
  }
  add(std::move(key), std::move(amounts));
}

}  // namespace torch_ort::backend::profile
