#include "backend/engine/explanation.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <atomic>
#include <mutex>

#include "aten_ops/operator.h"
#include "runtime/aten/memory.h"
#include "runtime/counters.h"
#include "runtime/graph/serialize.h"
#include "runtime/ort/legalize.h"
#include "runtime/support/lru_cache.h"

namespace torch_ort::backend::explanation {
namespace {

constexpr size_t kRememberedSequences = 4096;
constexpr size_t kOpsInSummary = 5;

struct Collector {
  std::atomic<int> listeners;
  std::atomic<bool> is_tallying;
  std::mutex mutex;
  std::vector<Event> events;
  std::map<TallyEntry, int64_t> tally;
  runtime::LruCache<size_t, bool> sequences{kRememberedSequences};  // hashes of lists of ops
};

Collector& collector() {
  static Collector instance;
  return instance;
}

void add(Event event) {
  const std::lock_guard lock(collector().mutex);
  if (collector().listeners > 0) collector().events.push_back(std::move(event));
}

void count(TallyEntry entry) {
  const std::lock_guard lock(collector().mutex);
  if (collector().is_tallying) ++collector().tally[std::move(entry)];
}

bool is_new_sequence(const Ops& ops) {
  const size_t hash = c10::hash<Ops>()(ops);
  const std::lock_guard lock(collector().mutex);
  return collector().sequences.find(hash) == nullptr && collector().sequences.insert(hash, true);
}

std::string model_of(const graph::Graph& graph) {
  return graph::serialize_standalone(runtime::ort::legalize_for_export(graph),
                                     graph::Scalars::Inputs);
}

// The number of ops, and the most frequent ones.
std::string summarize(const Ops& ops) {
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

}  // namespace

int64_t start() {
  const std::lock_guard lock(collector().mutex);
  ++collector().listeners;
  return std::ssize(collector().events);
}

std::vector<Event> stop(int64_t started) {
  const std::lock_guard lock(collector().mutex);
  std::vector<Event> events(collector().events.begin() + started, collector().events.end());
  if (--collector().listeners == 0) collector().events.clear();
  return events;
}

void start_tally() { collector().is_tallying = true; }

std::map<TallyEntry, int64_t> tally() {
  const std::lock_guard lock(collector().mutex);
  return collector().tally;
}

std::optional<std::string> user_line() {
  if (collector().listeners == 0 && !collector().is_tallying) return std::nullopt;
  // torch_ort/_diagnostics/explain.py implements it.
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("torch_ort::user_line", "");
  const runtime::PlainDispatch plain;
  torch::jit::Stack stack;
  op.callBoxed(stack);
  return stack.front().toStringRef();
}

void Preparation::start_lowering() {
  ++runtime::counters().graphs_lowered;
  has_lowered_ = true;
  compiled_before_ = runtime::counters().graphs_compiled;
}

void Preparation::finish_lowering(const Ops& ops, const std::string& failure) {
  const bool compiled = runtime::counters().graphs_compiled != compiled_before_;
  description_ =
      compiled ? "lowered and compiled, since " : "lowered, but not compiled again, since ";
  if (is_new_sequence(ops) && failure.empty()) {
    description_ += "this sequence of ops is new";
  } else if (failure.empty()) {
    description_ +=
        "these ops had other sizes, layouts, dtypes, options or referenced results before";
  } else {
    description_ += "these ops had other sizes before, and " + failure;
  }
}

void Preparation::note_binding() {
  ++runtime::counters().graphs_bound;
  description_ = "reused from the cache, and bound to these sizes";
}

void add_graph(const std::string& user_line, std::string_view cut, const Preparation& work,
               const Executable& executable) {
  count({"cut", user_line, std::string(cut)});
  if (work.has_lowered()) count({"new plan", user_line, work.description()});
  if (collector().listeners == 0) return;
  const graph::Graph graph = executable.concrete_graph();
  const runtime::Program& program = executable.program();
  add({user_line, summarize(executable.source().ops), std::string(cut), work.description(),
       model_of(graph), program.kernel_sources(), std::ssize(program.donations()),
       program.lifetimes(graph)});
}

void add_fallback(const std::string& op) {
  const auto line = user_line();
  if (!line) return;
  count({"fallback", *line, op});
  add({*line, op});
}

}  // namespace torch_ort::backend::explanation
