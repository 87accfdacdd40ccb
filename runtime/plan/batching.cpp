#include "runtime/plan/batching.h"

#include <algorithm>
#include <cstdint>
#include <unordered_map>

#include "runtime/graph/size_queries.h"

namespace torch_ort::runtime::plan {
namespace {

using namespace graph;

// A step's results are all in memory at once. These bound what a batch adds to that: its
// intermediates where they are computed ahead of their turn, and all its new buffers.
constexpr int64_t kMostEarlyBytes = 256 << 10;
constexpr int64_t kMostNewBytes = 32 << 20;
// How many of the latest steps with its kind of routine a part tries to join.
constexpr std::ptrdiff_t kReach = 16;

// Steps of different routines are mixed only to save a launch, so one of them has to be short.
constexpr size_t kMostMixedParts = 8;
constexpr int64_t kShortStepBytes = 32 << 20;

bool can_mix(const Task& first, const Task& second) {
  size_t count = 0;
  bool is_short = false;
  for (const Task* step : {&first, &second}) {
    const auto* parts = std::get_if<Parts>(step);
    if (parts == nullptr) return false;
    Dim bytes = 0;
    for (const Part& part : *parts) {
      if (!part.routine->can_mix(*std::get<Parts>(first).front().routine) ||
          ++count > kMostMixedParts)
        return false;
      bytes += part.bytes;
    }
    is_short = is_short || guess(bytes) < kShortStepBytes;
  }
  return is_short;
}

class Batcher {
 public:
  Batcher(const Graph& graph, const std::vector<Placement>& placements)
      : graph_(graph),
        is_output_(graph.size()),
        begun_(graph.size(), SIZE_MAX),
        written_(graph.size()),
        read_(graph.size()) {
    for (const ValueId output : graph.outputs) is_output_[placements[output].buffer] = true;
  }

  void add(LibraryCall call) {
    steps_.emplace_back(std::move(call));
    demands_.emplace_back();
    after_last_call_ = steps_.size();
  }

  // A part never moves ahead of a library call, where it would only hold memory for longer.
  void add(Parts parts) {
    size_t earliest = after_last_call_;
    for (const Part& part : parts) {
      for (const BufferId id : part.reads) earliest = std::max(earliest, written_[id]);
      for (const BufferId id : part.writes)
        earliest = std::max({earliest, written_[id], read_[id]});
    }
    for (Part& part : parts) {
      const size_t step = step_for(part, earliest);
      demands_[step].earliest = std::max(demands_[step].earliest, earliest);
      for (const BufferId id : part.reads) read_[id] = std::max(read_[id], step + 1);
      for (const BufferId id : part.writes) {
        begun_[id] = std::min(begun_[id], step);
        written_[id] = std::max(written_[id], step + 1);
      }
      std::get<Parts>(steps_[step]).push_back(std::move(part));
    }
  }

  // A step joins the one before it, if it need not wait for any of that.
  std::vector<Task> take() {
    std::vector<Task> mixed;
    size_t begun = 0;
    for (size_t step = 0; step < steps_.size(); ++step) {
      if (step != 0 && demands_[step].earliest <= begun && can_mix(mixed.back(), steps_[step])) {
        std::ranges::move(std::get<Parts>(steps_[step]),
                          std::back_inserter(std::get<Parts>(mixed.back())));
      } else {
        mixed.push_back(std::move(steps_[step]));
        begun = step;
      }
    }
    return mixed;
  }

 private:
  struct Demand {
    Dim early;
    Dim total;
    size_t earliest = 0;  // the first place where the step could stand
  };

  // An output that is written over an input takes no new memory.
  Demand demand_of(const Part& part, size_t step) const {
    Demand demand;
    for (const BufferId id : part.writes) {
      if (graph_[id].op == Op::Input) return {};
      if (begun_[id] <= step) continue;
      demand.total += nbytes(graph_[id].type);
      if (!is_output_[id]) demand.early += nbytes(graph_[id].type);
    }
    return demand;
  }

  bool try_join(size_t step, const Part& part) {
    const Parts& batch = std::get<Parts>(steps_[step]);
    if (!part.routine->can_join(*batch.front().routine, batch.size())) return false;
    Demand demand = demand_of(part, step);
    if (demand.total == 0) return true;
    if (step + 1 == steps_.size()) demand.early = 0;
    const Demand sum{demands_[step].early + demand.early, demands_[step].total + demand.total,
                     demands_[step].earliest};
    if (reaches(sum.early, kMostEarlyBytes) || reaches(sum.total, kMostNewBytes)) return false;
    demands_[step] = sum;
    return true;
  }

  size_t step_for(const Part& part, size_t earliest) {
    std::vector<size_t>& alike = steps_by_routine_[part.routine->hash()];
    const auto recent = alike.end() - std::min(kReach, std::ssize(alike));
    for (auto step = std::lower_bound(recent, alike.end(), earliest); step != alike.end(); ++step) {
      if (try_join(*step, part)) return *step;
    }
    demands_.push_back({0, demand_of(part, steps_.size()).total});
    steps_.emplace_back(Parts{});
    return alike.emplace_back(steps_.size() - 1);
  }

  const Graph& graph_;
  std::vector<bool> is_output_;
  std::vector<Task> steps_;
  std::vector<Demand> demands_;
  std::unordered_map<size_t, std::vector<size_t>> steps_by_routine_;
  size_t after_last_call_ = 0;
  std::vector<size_t> begun_;  // the first step that writes each buffer
  // One past the last step that wrote each buffer, and one past the last that read it.
  std::vector<size_t> written_;
  std::vector<size_t> read_;
};

}  // namespace

std::vector<Task> batch_tasks(const Graph& graph, const std::vector<Placement>& placements,
                              std::vector<Task> tasks) {
  Batcher batcher(graph, placements);
  for (Task& task : tasks) std::visit([&](auto& held) { batcher.add(std::move(held)); }, task);
  return batcher.take();
}

}  // namespace torch_ort::runtime::plan
