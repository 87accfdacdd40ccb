#include "runtime/cuda/kernel/launches.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <unordered_map>

#include "runtime/cuda/kernel/attention.h"
#include "runtime/cuda/kernel/source.h"
#include "runtime/graph/size_queries.h"

namespace torch_ort::runtime::cuda {
namespace {

// A batch's size is part of its source, and all of it is copied at each launch. So there is one
// size for the pieces of a concatenation, and one for optimizers.
constexpr size_t kSmallBatch = 4;
constexpr size_t kLargeBatchBytes = 8192;

size_t largest_batch(const KernelCode& code) {
  return std::max(2 * kSmallBatch, kLargeBatchBytes / ((code.words.size() + 1) * sizeof(int64_t)));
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

  bool can_mix(const plan::Routine& first) const override {
    const Grid& other = code_of(first).grid;
    return code.grid.shared_bytes == other.shared_bytes &&
           always_equal(code.grid.threads_x, other.threads_x) &&
           always_equal(code.grid.threads_y, other.threads_y);
  }

  size_t hash() const override { return std::hash<std::string>()(code.name); }

  KernelCode code;
};

std::unique_ptr<plan::Routine> generate(const plan::Body& body, plan::BufferId status) {
  return std::make_unique<KernelRoutine>(print_kernel(body, status));
}

std::unique_ptr<plan::Routine> generate_attention(const plan::LibraryCall& call) {
  return std::make_unique<KernelRoutine>(print_attention(call));
}

// Each kind of part has its source in a namespace, and each part has its own range of blocks.
std::pair<std::string, Launch> mixed_launch_of(const plan::Parts& parts) {
  Launch launch{0, KernelRoutine::code_of(*parts.front().routine).grid, {}};
  launch.grid.blocks = 0;
  std::vector<std::string_view> kinds;
  std::string source;
  std::string fields;
  std::string calls;
  for (size_t i = 0; i < parts.size(); ++i) {
    const KernelCode& code = KernelRoutine::code_of(*parts[i].routine);
    const auto kind = std::ranges::find(kinds, code.source) - kinds.begin();
    if (kind == std::ssize(kinds)) {
      kinds.emplace_back(code.source);
      source += fmt::format("namespace kind{} {{\n{}}}\n\n", kind, code.source);
    }
    fields += fmt::format("  i64 first{0};\n  kind{1}::Args part{0};\n", i, kind);
    calls.insert(0, fmt::format("  if (block >= a.first{0}) return run(a.part{0}, block - "
                                "unsigned(a.first{0}));\n",
                                i));
    launch.words.push_back({{}, launch.grid.blocks});
    launch.words.insert(launch.words.end(), code.words.begin(), code.words.end());
    launch.grid.blocks += code.grid.blocks;
  }
  source += fmt::format(
      "using kind0::kThreads;\n\nstruct Args {{\n{}}};\n\n"
      "DEVICE void run(const Args& a, unsigned block) {{\n{}}}\n",
      fields, calls);
  return {fmt::format("{}\nKERNEL({}, Args)\n", source, kernel_name("mixed", source)),
          std::move(launch)};
}

// The words are those of `Batch` in device/prelude.cuh.
std::pair<std::string, Launch> launch_of(const plan::Parts& parts) {
  const KernelCode& first = KernelRoutine::code_of(*parts.front().routine);
  if (parts.size() == 1) {
    return {fmt::format("{}\nKERNEL({}, Args)\n", first.source, first.name),
            {0, first.grid, first.words}};
  }
  const auto differs = [&](const plan::Part& part) {
    return KernelRoutine::code_of(*part.routine).source != first.source;
  };
  if (std::ranges::any_of(parts, differs)) return mixed_launch_of(parts);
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
  return {.library = std::move(library),
          .pads_products = true,
          .splits_reductions = true,
          .reduces_thin_products = true,
          .folds_norms = true,
          .merges_products = true,
          .generate = generate,
          .generate_attention = generate_attention};
}

KernelPlan::KernelPlan(plan::Plan planned) : plan::Plan(std::move(planned)) {
  std::unordered_map<std::string, size_t> known;
  for (size_t index = 0; index < steps.size(); ++index) {
    plan::Task& step = steps[index];
    if (index == 0 || plan::needs_host(step) || plan::needs_host(steps[index - 1])) {
      pieces.push_back({index, index, launches.size(), launches.size()});
    }
    ++pieces.back().end_step;
    if (std::holds_alternative<plan::LibraryCall>(step)) continue;
    ++pieces.back().end_launch;
    auto [source, launch] = launch_of(std::get<plan::Parts>(step));
    const auto [entry, is_new] = known.emplace(source, sources.size());
    if (is_new) sources.push_back(std::move(source));
    launch.kernel = entry->second;
    launches.push_back(std::move(launch));
    // A profile, and a run that fails, still need to know what each part computes and writes.
    for (plan::Part& part : std::get<plan::Parts>(step)) {
      part.routine.reset();
      part.reads = {};
      part.crossing = {};
    }
  }
}

size_t KernelPlan::bytes_held() const {
  size_t bytes = plan::Plan::bytes_held();
  for (const std::string& source : sources) bytes += source.size();
  for (const Launch& launch : launches)
    bytes += sizeof(Launch) + launch.words.capacity() * sizeof(Word);
  return bytes;
}

}  // namespace torch_ort::runtime::cuda
