#include "runtime/cuda/executor.h"

#include <deque>

#include "runtime/cuda/replays.h"
#include "runtime/library/library.h"
#include "runtime/run/executor.h"

namespace torch_ort::runtime::cuda {
namespace {

class LoadedKernels final : public run::LoadedPlan {
 public:
  LoadedKernels(const Configuration& configuration, KernelCache& cache, plan::Plan planned)
      : configuration_(configuration),
        plan_(std::move(planned)),
        kernels_(cache.get(plan_.sources)) {
    for (const Piece& piece : plan_.pieces)
      replays_.emplace_back(configuration, plan_, kernels_, piece);
  }

  const plan::Plan& plan() const override { return plan_; }
  std::vector<std::string> kernel_sources() const override { return plan_.sources; }
  size_t bytes_held() const override { return plan_.bytes_held(); }

  std::function<void(Pass&)> bind() override {
    using Shelves = std::vector<std::shared_ptr<Replays::Shelf>>;
    return [this, shelves = Shelves(replays_.size())](Pass& pass) mutable {
      // A replay can neither free buffers on the way, nor show its steps to a profile.
      if (pass.turnover != nullptr || pass.observer != nullptr) {
        return configuration_.issue_steps(plan_, kernels_, plan_.whole(), pass);
      }
      for (size_t i = 0; i < shelves.size(); ++i) replays_[i].issue(shelves[i], pass);
    };
  }

 private:
  const Configuration& configuration_;
  const KernelPlan plan_;
  const Kernels kernels_;
  std::deque<Replays> replays_;  // one for each piece
};

plan::Target target_for(const Configuration& configuration) {
  const Choices& choices = configuration.choices;
  const std::string architecture = configuration.driver->architecture();
  plan::Target target = gpu_target(
      library::ops_on({.capability = architecture == "host" ? 0 : std::stoi(architecture.substr(3)),
                       .writes_results_directly = choices.writes_results_directly,
                       .attends_by_cudnn = choices.attends_by_cudnn,
                       .recurs_by_cudnn = choices.recurs_by_cudnn}));
  target.reduces_thin_products = choices.generates_thin_products;
  target.fuses_epilogues = choices.fuses_epilogues;
  return target;
}

class Gpu final : public run::Machine {
 public:
  explicit Gpu(Configuration given)
      : configuration_(std::move(given)),
        kernels_(*configuration_.driver, configuration_.compilers, configuration_.cache_dir) {
    target = target_for(configuration_);
    memory = configuration_.memory;
    allocator = configuration_.allocator;
    traits = kTraits;
    traits.freezes_weights = configuration_.choices.freezes_weights;
  }

  std::unique_ptr<run::LoadedPlan> load(const graph::Graph& /*graph*/, plan::Plan plan) override {
    return std::make_unique<LoadedKernels>(configuration_, kernels_, std::move(plan));
  }

  void empty_cache() override { configuration_.driver->empty_cache(); }
  void synchronize() override { configuration_.driver->synchronize(); }
  void check_not_capturing() const override { configuration_.driver->check_not_capturing(); }

 private:
  Configuration configuration_;
  KernelCache kernels_;
};

}  // namespace

std::unique_ptr<Executor> make_executor(Configuration configuration) {
  return run::make_executor(std::make_unique<Gpu>(std::move(configuration)));
}

}  // namespace torch_ort::runtime::cuda
