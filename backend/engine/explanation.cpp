#include "backend/engine/explanation.h"

#include <c10/util/hash.h>

#include <algorithm>
#include <atomic>
#include <mutex>

#include "backend/engine/profile.h"
#include "runtime/counters.h"
#include "runtime/graph/kernel_call.h"
#include "runtime/graph/serialize.h"
#include "runtime/ort/legalize.h"
#include "runtime/support/lru_cache.h"

namespace torch_ort::backend::explanation {
namespace {

constexpr size_t kRememberedSequences = 4096;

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
  return graph::serialize_standalone(
      runtime::ort::legalize_for_export(graph::without_kernel_calls(graph)));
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

std::optional<std::string> user_line(bool is_wanted) {
  if (!is_wanted && collector().listeners == 0 && !collector().is_tallying && !profile::is_on()) {
    return std::nullopt;
  }
  const profile::Timer timer(profile::Phase::Profiling);
  return find_user_line();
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
  add({user_line, profile::summarize(executable.source().ops), std::string(cut), work.description(),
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
