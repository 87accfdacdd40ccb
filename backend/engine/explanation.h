#pragma once

// Collects the graphs and fallbacks that torch_ort.explain() reports.

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "backend/engine/executable.h"

namespace torch_ort::backend::explanation {

struct Event {
  std::string user_line;
  std::string ops;    // of a graph, or the name of the op that fell back
  std::string cut;    // why the graph ended; empty for a fallback
  std::string work;   // what had to be done before it could run, and why
  std::string model;  // ONNX
  std::vector<std::string> kernels;
  int64_t outputs_in_place = 0;
  std::vector<runtime::Lifetime> buffers;
};

// Collection goes on until each start() has had its stop(), which returns the events in between.
int64_t start();
std::vector<Event> stop(int64_t started);

// A whole program's events are too many to keep, so the tally only counts those that are alike.
struct TallyEntry {
  std::string kind;  // "cut", "new plan" or "fallback"
  std::string user_line;
  std::string cause;

  friend bool operator<(const TallyEntry& a, const TallyEntry& b) {
    return std::tie(a.kind, a.user_line, a.cause) < std::tie(b.kind, b.user_line, b.cause);
  }
};

// It goes on until the process ends.
void start_tally();
std::map<TallyEntry, int64_t> tally();

// Where the user's program is, if `is_wanted` or if explain() or a profile is collecting. This
// calls into Python, so hold no lock.
std::optional<std::string> user_line(bool is_wanted = false);

// What it took to get a graph ready. At first that is nothing: it was cached.
class Preparation {
 public:
  // This is also what counts the graph as lowered.
  void start_lowering();
  // `failure` is the guard of an earlier plan that these sizes did not pass, if there is one.
  void finish_lowering(const Ops& ops, const std::string& failure = {});
  void note_binding();
  void note_freezing() { description_ = "lowered again, since its weights have stopped changing"; }
  const std::string& description() const { return description_; }
  bool has_lowered() const { return has_lowered_; }

 private:
  bool has_lowered_ = false;
  int64_t compiled_before_ = 0;
  std::string description_ = "reused from the cache";
};

void add_graph(const std::string& user_line, std::string_view cut, const Preparation& work,
               const Executable& executable);
void add_fallback(const std::string& op);

}  // namespace torch_ort::backend::explanation
