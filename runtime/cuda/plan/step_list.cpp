#include "runtime/cuda/plan/step_list.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

namespace torch_ort::runtime::cuda {
namespace {

// A batch's size is part of its source, and all of it is copied at each launch. So there is one
// size for the pieces of a concatenation, and one for optimizers.
constexpr size_t kSmallBatch = 4;
constexpr size_t kLargeBatchBytes = 8192;

size_t largest_batch(const KernelPart& part) {
  if (part.geometry.shared_bytes != 0) return 1;
  return std::max(kSmallBatch, kLargeBatchBytes / ((part.words.size() + 1) * sizeof(int64_t)));
}

// The words are those of `Batch` in device/prelude.cuh.
std::pair<std::string, Launch> launch_of(const std::vector<KernelPart>& parts) {
  const KernelPart& first = parts.front();
  if (parts.size() == 1) {
    return {first.source + "\nKERNEL(Args)\n", {0, first.geometry, first.words}};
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
  return {
      fmt::format("{}\nusing Parts = Batch<Args, {}>;\nKERNEL(Parts)\n", first.source, capacity),
      std::move(launch)};
}

size_t lookup(const std::map<BufferId, size_t>& steps, BufferId buffer) {
  const auto found = steps.find(buffer);
  return found == steps.end() ? 0 : found->second;
}

}  // namespace

// A part never moves ahead of a library call, where it would only hold memory for longer.
size_t StepList::earliest_step(const KernelPart& part) const {
  size_t earliest = after_last_call_;
  for (const BufferId buffer : part.reads) earliest = std::max(earliest, lookup(written_, buffer));
  for (const BufferId buffer : part.writes) {
    earliest = std::max({earliest, lookup(written_, buffer), lookup(read_, buffer)});
  }
  return earliest;
}

size_t StepList::join_or_append(KernelPart part, size_t earliest) {
  for (size_t step = earliest; step < steps_.size(); ++step) {
    auto& batch = std::get<Batch>(steps_[step]);
    if (batch.size() < largest_batch(part) && batch.front().source == part.source) {
      batch.push_back(std::move(part));
      return step;
    }
  }
  steps_.emplace_back(Batch{std::move(part)});
  return steps_.size() - 1;
}

void StepList::add_parts(std::vector<KernelPart> parts) {
  size_t earliest = 0;
  for (const KernelPart& part : parts) earliest = std::max(earliest, earliest_step(part));
  for (KernelPart& part : parts) {
    const size_t step = join_or_append(std::move(part), earliest);
    const KernelPart& added = std::get<Batch>(steps_[step]).back();
    for (const BufferId buffer : added.reads) read_[buffer] = std::max(read_[buffer], step + 1);
    for (const BufferId buffer : added.writes)
      written_[buffer] = std::max(written_[buffer], step + 1);
  }
}

void StepList::add_call(LibraryCall call) {
  steps_.emplace_back(std::move(call));
  after_last_call_ = steps_.size();
}

Plan StepList::finish() && {
  Plan plan;
  std::map<std::string, size_t> known;
  for (auto& step : steps_) {
    if (auto* call = std::get_if<LibraryCall>(&step)) {
      plan.steps.push_back({std::move(*call)});
      continue;
    }
    auto [source, launch] = launch_of(std::get<Batch>(step));
    const auto [entry, is_new] = known.emplace(source, plan.sources.size());
    if (is_new) plan.sources.push_back(std::move(source));
    launch.kernel = entry->second;
    plan.steps.push_back({std::move(launch)});
  }
  return plan;
}

}  // namespace torch_ort::runtime::cuda
