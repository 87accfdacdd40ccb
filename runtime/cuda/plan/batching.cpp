#include "runtime/cuda/plan/batching.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <map>

namespace torch_ort::runtime::cuda {
namespace {

// A batch's size is part of its source, and all of it is copied at each launch. So there is one
// size for the pieces of a concatenation, and one for optimizers.
constexpr size_t kSmallBatch = 4;
constexpr size_t kLargeBatchBytes = 8192;

size_t largest_batch(const KernelPart& part) {
  return std::max(kSmallBatch, kLargeBatchBytes / ((part.words.size() + 1) * sizeof(int64_t)));
}

// The words are those of `Batch` in device/prelude.cuh.
std::pair<std::string, Launch> launch_of(const Parts& parts) {
  const KernelPart& first = parts.front();
  if (parts.size() == 1) {
    return {fmt::format("{}\nKERNEL({}, Args)\n", first.source, first.name),
            {0, first.geometry, first.words}};
  }
  const size_t capacity = parts.size() <= kSmallBatch ? kSmallBatch : largest_batch(first);
  Launch launch{0, first.geometry, {}};
  launch.geometry.blocks = 0;
  for (const KernelPart& part : parts) {
    launch.words.push_back({{}, launch.geometry.blocks});
    launch.geometry.blocks += part.geometry.blocks;
  }
  launch.words.resize(capacity, {{}, std::numeric_limits<int64_t>::max()});
  for (const KernelPart& part : parts) {
    launch.words.insert(launch.words.end(), part.words.begin(), part.words.end());
  }
  launch.words.resize(capacity * (first.words.size() + 1));
  return {fmt::format("{}\nusing Parts = Batch<Args, {}>;\nKERNEL({}_batch, Parts)\n", first.source,
                      capacity, first.name),
          std::move(launch)};
}

bool can_share_launch(const Parts& batch, const KernelPart& part) {
  const KernelPart& first = batch.front();
  return batch.size() < largest_batch(part) && first.source == part.source &&
         first.geometry.threads_x == part.geometry.threads_x;
}

class Batcher {
 public:
  void add(LibraryCall call) {
    steps_.emplace_back(std::move(call));
    after_last_call_ = steps_.size();
  }

  // A part never moves ahead of a library call, where it would only hold memory for longer.
  void add(Parts parts) {
    size_t earliest = after_last_call_;
    for (const KernelPart& part : parts) {
      for (const BufferId id : part.reads) earliest = std::max(earliest, written_[id]);
      for (const BufferId id : part.writes)
        earliest = std::max({earliest, written_[id], read_[id]});
    }
    for (KernelPart& part : parts) {
      const size_t step = step_for(part, earliest);
      for (const BufferId id : part.reads) read_[id] = std::max(read_[id], step + 1);
      for (const BufferId id : part.writes) written_[id] = std::max(written_[id], step + 1);
      std::get<Parts>(steps_[step]).push_back(std::move(part));
    }
  }

  std::vector<Task> take() { return std::move(steps_); }

 private:
  size_t step_for(const KernelPart& part, size_t earliest) {
    for (size_t step = earliest; step < steps_.size(); ++step) {
      if (can_share_launch(std::get<Parts>(steps_[step]), part)) return step;
    }
    steps_.emplace_back(Parts{});
    return steps_.size() - 1;
  }

  std::vector<Task> steps_;
  size_t after_last_call_ = 0;
  // One past the last step that wrote each buffer, and one past the last that read it.
  std::map<BufferId, size_t> written_;
  std::map<BufferId, size_t> read_;
};

}  // namespace

Plan batch_tasks(std::vector<Task> tasks) {
  Batcher batcher;
  for (Task& task : tasks) std::visit([&](auto& held) { batcher.add(std::move(held)); }, task);

  Plan plan;
  std::map<std::string, size_t> known;
  for (Task& step : batcher.take()) {
    if (auto* call = std::get_if<LibraryCall>(&step)) {
      if (call->draw) plan.is_replayable = false;
      plan.steps.push_back({std::move(*call)});
      continue;
    }
    for (const KernelPart& part : std::get<Parts>(step)) plan.cost.kernel_bytes += part.bytes;
    auto [source, launch] = launch_of(std::get<Parts>(step));
    const auto [entry, is_new] = known.emplace(source, plan.sources.size());
    if (is_new) plan.sources.push_back(std::move(source));
    launch.kernel = entry->second;
    plan.steps.push_back({std::move(launch)});
  }
  return plan;
}

}  // namespace torch_ort::runtime::cuda
