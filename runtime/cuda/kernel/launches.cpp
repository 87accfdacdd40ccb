#include "runtime/cuda/kernel/launches.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <unordered_map>

#include "runtime/graph/size_queries.h"

namespace torch_ort::runtime::cuda {
namespace {

// A batch's size is part of its source, and all of it is copied at each launch. So there is one
// size for the pieces of a concatenation, and one for optimizers.
constexpr size_t kSmallBatch = 4;
constexpr size_t kLargeBatchBytes = 8192;

size_t largest_batch(const KernelCode& code) {
  return std::max(kSmallBatch, kLargeBatchBytes / ((code.words.size() + 1) * sizeof(int64_t)));
}

struct KernelRoutine final : plan::Routine {
  explicit KernelRoutine(KernelCode code) : code(std::move(code)) {}

  static const KernelCode& code_of(const plan::Routine& routine) {
    return static_cast<const KernelRoutine&>(routine).code;
  }

  bool can_join(const plan::Routine& first, size_t count) const override {
    return count < largest_batch(code) && code_of(first).source == code.source &&
           always_equal(code_of(first).grid.threads_x, code.grid.threads_x);
  }

  size_t hash() const override { return std::hash<std::string>()(code.name); }

  KernelCode code;
};

std::unique_ptr<plan::Routine> generate(const plan::Body& body, plan::BufferId status) {
  return std::make_unique<KernelRoutine>(print_kernel(body, status));
}

// The words are those of `Batch` in device/prelude.cuh.
std::pair<std::string, Launch> launch_of(const plan::Parts& parts) {
  const KernelCode& first = KernelRoutine::code_of(*parts.front().routine);
  if (parts.size() == 1) {
    return {fmt::format("{}\nKERNEL({}, Args)\n", first.source, first.name),
            {0, first.grid, first.words}};
  }
  const size_t capacity = parts.size() <= kSmallBatch ? kSmallBatch : largest_batch(first);
  Launch launch{0, first.grid, {}};
  launch.grid.blocks = 0;
  for (const plan::Part& part : parts) {
    launch.words.push_back({{}, launch.grid.blocks});
    launch.grid.blocks += KernelRoutine::code_of(*part.routine).grid.blocks;
  }
  launch.words.resize(capacity, {{}, std::numeric_limits<int64_t>::max()});
  for (const plan::Part& part : parts) {
    const std::vector<Word>& words = KernelRoutine::code_of(*part.routine).words;
    launch.words.insert(launch.words.end(), words.begin(), words.end());
  }
  launch.words.resize(capacity * (first.words.size() + 1));
  return {fmt::format("{}\nusing Parts = Batch<Args, {}>;\nKERNEL({}_batch, Parts)\n", first.source,
                      capacity, first.name),
          std::move(launch)};
}

}  // namespace

plan::Target gpu_target(std::vector<plan::LibraryOp> library) {
  return {std::move(library), /*pads_products=*/true, /*splits_reductions=*/true, generate};
}

KernelPlan::KernelPlan(plan::Plan planned) : plan::Plan(std::move(planned)) {
  std::unordered_map<std::string, size_t> known;
  for (plan::Task& step : steps) {
    if (const auto* call = std::get_if<plan::LibraryCall>(&step)) {
      if (call->draw) is_replayable = false;
      continue;
    }
    auto [source, launch] = launch_of(std::get<plan::Parts>(step));
    const auto [entry, is_new] = known.emplace(source, sources.size());
    if (is_new) sources.push_back(std::move(source));
    launch.kernel = entry->second;
    launches.push_back(std::move(launch));
    step = plan::Parts();  // the launch has all that is needed of them
  }
}

size_t KernelPlan::bytes_held() const {
  size_t bytes = memory.buffers.size() * sizeof(plan::Buffer) + steps.size() * sizeof(plan::Task);
  for (const std::string& source : sources) bytes += source.size();
  for (const Launch& launch : launches)
    bytes += sizeof(Launch) + launch.words.capacity() * sizeof(Word);
  for (const plan::Task& step : steps) {
    const auto* call = std::get_if<plan::LibraryCall>(&step);
    if (call == nullptr) continue;
    // Each view of a tensor has sizes and strides, much like the node.
    bytes += graph::bytes_held(call->node) * (1 + call->operands.size() + call->results.size());
  }
  return bytes;
}

}  // namespace torch_ort::runtime::cuda
