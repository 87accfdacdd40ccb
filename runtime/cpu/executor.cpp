#include "runtime/cpu/executor.h"

#include <c10/core/CPUAllocator.h>

#include "runtime/aten/math_settings.h"
#include "runtime/counters.h"
#include "runtime/cpu/calls/calls.h"
#include "runtime/cpu/kernels/dispatch.h"
#include "runtime/cpu/kernels/workspace.h"
#include "runtime/cpu/tiles/interpreter.h"
#include "runtime/cpu/trace.h"
#include "runtime/library/library.h"
#include "runtime/run/executor.h"
#include "runtime/support/lru_cache.h"

namespace torch_ort::runtime::cpu {
namespace {

constexpr size_t kRememberedGraphs = 4096;
constexpr int64_t kLargeKernel = 1 << 14;

const Step& step_of(const std::unique_ptr<plan::Routine>& routine) {
  return static_cast<const Step&>(*routine);
}

class LoadedSteps final : public run::LoadedPlan {
 public:
  LoadedSteps(plan::Plan plan, Trace* trace, int64_t number)
      : plan_(std::move(plan)), trace_(trace), number_(number) {}

  const plan::Plan& plan() const override { return plan_; }

  std::function<void(run::Pass&)> bind() override {
    return [this](run::Pass& pass) { run(pass); };
  }

  size_t bytes_held() const override {
    size_t bytes = plan_.bytes_held();
    for (const plan::Task& task : plan_.steps) {
      if (const auto* parts = std::get_if<plan::Parts>(&task)) {
        for (const plan::Part& part : *parts) bytes += step_of(part.routine).bytes_held();
      } else if (const auto& routine = std::get<plan::LibraryCall>(task).routine) {
        bytes += step_of(routine).bytes_held();
      }
    }
    return bytes;
  }

 private:
  // Returns what a profile calls it.
  static std::string_view run_task(const plan::Task& task, run::Stepper& stepper, run::Pass& pass) {
    if (const auto* parts = std::get_if<plan::Parts>(&task)) {
      for (const plan::Part& part : *parts) {
        step_of(part.routine).run(pass.sizes, pass.addresses);
        ++pass.finished_parts;
      }
      return step_of(parts->front().routine).name();
    }
    const auto& call = std::get<plan::LibraryCall>(task);
    if (call.routine) {
      step_of(call.routine).run(pass.sizes, pass.addresses);
    } else {
      stepper.call(call);
    }
    return name_of(call.node.op);
  }

  void run(run::Pass& pass) const {
    run::Stepper stepper(plan_, pass);
    std::vector<Trace::Event> events;
    for (size_t step = 0; step < plan_.steps.size(); ++step) {
      stepper.begin(step);
      const auto start = trace_ != nullptr ? Trace::Clock::now() : Trace::Clock::time_point();
      const std::string_view name = run_task(plan_.steps[step], stepper, pass);
      if (trace_ != nullptr) events.push_back({name, start, Trace::Clock::now()});
      stepper.end(step);
    }
    if (trace_ != nullptr) trace_->add(number_, events);
  }

  const plan::Plan plan_;
  Trace* trace_;
  int64_t number_;
};

class Cpu final : public run::Machine {
 public:
  explicit Cpu(const std::filesystem::path& profile_dir) {
    std::vector own_types{graph::DType::Float32, graph::DType::Float16, graph::DType::BFloat16};
    std::erase_if(own_types, std::not_fn(multiplies_in));
    target = {.library = library::ops_on({.is_cpu = true}),
              .reduces_thin_products = true,
              .spares_memory = true,
              .own_types = own_types,
              .large_kernel = kLargeKernel,
              .panel_width = kernels().matrices.panel_width,
              .generate = interpret,
              .generate_attention = adopt_few_queries,
              .adopt = adopt};
    std::ranges::move(own_ops(), std::back_inserter(target.library));
    if (kernels().matrices.has_pairs && target.owns(graph::DType::BFloat16))
      target.allows_bfloat16 = allows_bfloat16;
    allocator = c10::GetCPUAllocator();
    traits = kTraits;
    if (!profile_dir.empty()) trace_ = std::make_unique<Trace>(profile_dir);
  }

  std::unique_ptr<run::LoadedPlan> load(const graph::Graph& graph, plan::Plan plan) override {
    if (const size_t form = graph::hash_without_sizes(graph); seen_.find(form) == nullptr) {
      seen_.insert(form, true);
      ++counters().graphs_compiled;
    }
    return std::make_unique<LoadedSteps>(std::move(plan), trace_.get(), plans_++);
  }

  void free_workspaces() override { Workspace::empty_cache(); }

 private:
  std::unique_ptr<Trace> trace_;
  LruCache<size_t, bool> seen_{kRememberedGraphs};
  int64_t plans_ = 0;
};

}  // namespace

std::unique_ptr<Executor> make_executor(const std::filesystem::path& profile_dir) {
  return run::make_executor(std::make_unique<Cpu>(profile_dir));
}

}  // namespace torch_ort::runtime::cpu
