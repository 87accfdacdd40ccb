#include "runtime/run/executor.h"

#include <ATen/Context.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cstring>
#include <mutex>

#include "runtime/aten/memory.h"
#include "runtime/aten/streams.h"
#include "runtime/counters.h"
#include "runtime/graph/serialize.h"
#include "runtime/plan/freezing.h"
#include "runtime/plan/scratch.h"
#include "runtime/run/frozen_weights.h"

namespace torch_ort::runtime::run {
namespace {

using plan::Buffer;

// A run that frees its inputs on the way is not replayed, so it has to save at least this, and this
// part of all that it uses.
constexpr int64_t kLeastSaving = 16 << 20;
constexpr int64_t kLeastSavedPart = 8;
// Memory that is kept between runs goes back when this many in a row have needed a small part of
// it.
constexpr int64_t kMostModestRuns = 64;
constexpr int64_t kModestPart = 4;
constexpr int64_t kFewestReturnedBytes = 8 << 20;

// What all of an executor's programs share. The lock guards every member, and the programs too.
struct Context {
  explicit Context(std::unique_ptr<Machine> given)
      : machine(std::move(given)), memory(machine->memory) {}

  // Runs share the scratch memory, so each waits for the last, which may be on another stream.
  // The user may destroy a stream of their own, so it is the end of a run on one that is kept.
  [[nodiscard]] auto take_turn() {
    const c10::Stream current = current_stream(memory);
    const c10::Stream standard(c10::Stream::DEFAULT, current.device());
    if (end_on_side_stream) {
      end_on_side_stream->block(current);
    } else {
      order_streams(standard, current);
    }
    end_on_side_stream.reset();
    return c10::make_scope_exit([this, current, standard] {
      try {
        if (current != standard) end_on_side_stream.emplace(memory.type()).record(current);
      } catch (const c10::Error& error) {
        // Only a broken context fails here, and then so does every later call.
        TORCH_WARN(error.what_without_backtrace());
      }
    });
  }

  void resize_scratch(int64_t bytes) {
    const OnDefaultStream owner(memory);
    scratch = {};  // first, so that the two are never held together
    if (bytes != 0) scratch = {c10::Storage::use_byte_size_t(), bytes, machine->allocator};
  }

  // It grows by at least an eighth, so that a length that creeps up seldom moves it.
  char* reserve_scratch(int64_t bytes) {
    const auto held = scratch ? static_cast<int64_t>(scratch.nbytes()) : 0;
    if (held < bytes) resize_scratch(std::max(bytes, held + held / 8));
    return static_cast<char*>(scratch.mutable_data());
  }

  // `bytes` are those of a run's scratch memory, inputs and outputs.
  void count_run(int64_t scratch_bytes, int64_t bytes) {
    largest_run = std::max(largest_run, bytes);
    const auto held = scratch ? static_cast<int64_t>(scratch.nbytes()) : 0;
    const bool is_modest = bytes * kModestPart < largest_run ||
                           (held >= kFewestReturnedBytes && scratch_bytes * kModestPart < held);
    modest_runs = is_modest ? modest_runs + 1 : 0;
    if (modest_runs < kMostModestRuns || largest_run < kFewestReturnedBytes) return;
    resize_scratch(0);
    machine->free_workspaces();
    largest_run = modest_runs = 0;
  }

  const std::unique_ptr<Machine> machine;
  const c10::Device memory;
  std::mutex mutex;
  c10::Storage scratch;
  FrozenWeights weights;
  int64_t largest_run = 0;  // since memory last went back
  int64_t modest_runs = 0;
  std::optional<c10::Event> end_on_side_stream;
};

struct Prepared {
  std::unique_ptr<LoadedPlan> loaded;
  std::vector<FrozenWeights::Recipe> recipes;  // one for each input after the caller's
};

class BoundProgram final : public Program {
 public:
  BoundProgram(Context& context, std::shared_ptr<Prepared> prepared, graph::Ints sizes)
      : context_(context),
        prepared_(std::move(prepared)),
        plan_(prepared_->loaded->plan()),
        sizes_(std::move(sizes)),
        scratch_(plan::assign_scratch(plan_.memory, sizes_)),
        total_bytes_(scratch_.bytes),
        issue_(prepared_->loaded->bind()) {
    for (const Buffer& buffer : plan_.memory.buffers) {
      const bool is_boundary =
          buffer.home == Buffer::Home::Input || buffer.home == Buffer::Home::Output;
      if (is_boundary) total_bytes_ += buffer.bytes.evaluate(sizes_);
    }
  }

  const Donations& donations() const override { return plan_.donations; }
  std::vector<Lifetime> lifetimes(const graph::Graph& /*graph*/) const override {
    return plan_.memory.lifetimes(sizes_);
  }
  std::vector<std::string> kernel_sources() const override {
    return prepared_->loaded->kernel_sources();
  }
  size_t bytes_held() const override {
    return (sizes_.size() + scratch_.offsets.size()) * sizeof(int64_t);
  }

  bool gains_from_freeing(const std::vector<bool>& given) const override {
    std::vector<bool> spent = given;
    spent.resize(given.size() + prepared_->recipes.size());
    const int64_t saving = plan_.memory.saving(spent, sizes_);
    return saving >= std::max(kLeastSaving, total_bytes_ / kLeastSavedPart);
  }

  void run(const Bindings& bindings) override {
    std::unique_lock lock(context_.mutex);
    const PlainDispatch plain;
    const c10::DeviceGuard device(context_.memory);
    context_.machine->check_not_capturing();
    const auto turn = context_.take_turn();
    std::vector<void*> inputs(bindings.inputs.begin(), bindings.inputs.end());
    std::vector<c10::Storage> weights;
    {
      const OnDefaultStream owner(context_.memory);
      context_.weights.count_run(bindings.stamps);
      context_.count_run(scratch_.bytes, total_bytes_);
      for (FrozenWeights::Recipe& recipe : prepared_->recipes) {
        inputs.push_back(
            weights.emplace_back(context_.weights.get(recipe, bindings)).mutable_data());
      }
    }
    Bindings with_weights = bindings;
    with_weights.inputs = inputs;
    char* scratch = context_.reserve_scratch(scratch_.bytes);
    if (!context_.machine->traits.runs_overlap) return run_in(scratch, with_weights);

    c10::Storage own = std::exchange(context_.scratch, {});
    const auto give_back = c10::make_scope_exit([&] {
      lock.lock();
      context_.scratch = std::move(own);
    });
    lock.unlock();
    run_in(scratch, with_weights);
  }

  // For a caller that has the context's lock and its turn.
  void run_in_turn(const Bindings& bindings) {
    run_in(context_.reserve_scratch(scratch_.bytes), bindings);
  }

 private:
  void run_in(char* scratch, const Bindings& bindings) {
    upload_header(bindings, scratch);
    Pass pass{context_.memory,   sizes_,           addresses(bindings, scratch), bindings.scalars,
              bindings.turnover, bindings.observer};
    try {
      issue_(pass);
    } catch (const std::exception&) {
      if (bindings.progress.empty()) throw;
      report_progress(plan_, pass, bindings.progress);
      copy_status(scratch, bindings.status);
      throw;
    }
    copy_status(scratch, bindings.status);
    const plan::Cost& cost = plan_.cost;
    counters().kernel_launches += cost.launches;
    counters().kernel_bytes += cost.kernel_bytes.evaluate(sizes_);
    counters().library_calls += cost.library_calls;
    counters().library_bytes += cost.library_bytes.evaluate(sizes_);
    counters().library_flops += cost.library_flops.evaluate(sizes_);
  }

  void copy_status(char* scratch, void* destination) const {
    const Buffer& status = plan_.memory.status();
    if (const int64_t bytes = status.bytes.number(); bytes != 0) {
      bytes_at(destination, bytes).copy_(bytes_at(scratch + status.place, bytes));
    }
  }

  at::Tensor bytes_at(void* address, int64_t count) const {
    return bytes_of(borrow(address, count, context_.memory), count);
  }

  // The scalars go to a fixed place, so that a replay sees new ones, and zeros go to the status.
  void upload_header(const Bindings& bindings, char* scratch) const {
    const int64_t bytes = plan_.memory.header_bytes();
    const auto fill = [&](void* header) {
      std::memset(header, 0, bytes);
      std::ranges::copy(bindings.scalars, static_cast<int64_t*>(header));
    };
    if (bytes == 0) return;
    if (context_.memory.is_cpu()) return fill(scratch);
    // PyTorch's pinned allocator does not reuse a block while a copy from it is under way.
    const c10::Storage header(c10::Storage::use_byte_size_t(), bytes,
                              at::detail::getCUDAHooks().getPinnedMemoryAllocator());
    fill(header.mutable_data());
    bytes_at(scratch, bytes).copy_(bytes_of(header, bytes), /*non_blocking=*/true);
  }

  std::vector<int64_t> addresses(const Bindings& bindings, char* scratch) const {
    std::vector<int64_t> addresses;
    addresses.reserve(plan_.memory.buffers.size());
    for (const auto& [home, op, place, bytes, replaces] : plan_.memory.buffers) {
      const void* address = nullptr;
      if (home == Buffer::Home::Input) address = bindings.inputs[place];
      if (home == Buffer::Home::Output) address = bindings.outputs[place];
      if (home == Buffer::Home::Header) address = scratch + place;
      if (home == Buffer::Home::Scratch) address = scratch + scratch_.offsets[addresses.size()];
      addresses.push_back(reinterpret_cast<int64_t>(address));
    }
    return addresses;
  }

  Context& context_;
  std::shared_ptr<Prepared> prepared_;
  const plan::Plan& plan_;
  graph::Ints sizes_;
  plan::Scratch scratch_;
  int64_t total_bytes_;  // of its inputs, outputs and scratch memory
  std::function<void(Pass&)> issue_;
};

class PlannedProgram final : public GeneralProgram {
 public:
  PlannedProgram(Context& context, std::shared_ptr<Prepared> prepared)
      : context_(context), prepared_(std::move(prepared)) {}

  std::unique_ptr<Program> bind(const graph::Ints& values) const override {
    return std::make_unique<BoundProgram>(context_, prepared_, values);
  }
  size_t bytes_held() const override { return prepared_->loaded->bytes_held(); }

 private:
  Context& context_;
  std::shared_ptr<Prepared> prepared_;
};

class PlanningExecutor final : public Executor {
 public:
  explicit PlanningExecutor(std::unique_ptr<Machine> machine)
      : Executor(machine->traits), context_(std::move(machine)), machine_(*context_.machine) {}

  std::unique_ptr<Program> compile(const graph::Graph& graph, const Donations& offered) override {
    return compile_general(graph, offered, {})->bind({});
  }

  std::unique_ptr<GeneralProgram> compile_general(const graph::Graph& graph,
                                                  const Donations& offered,
                                                  std::span<const uint64_t> steady) override {
    return std::make_unique<PlannedProgram>(
        context_, steady.empty() ? load(graph, offered) : load_frozen(graph, offered, steady));
  }

  std::vector<size_t> find_weights(const graph::Graph& graph) const override {
    if (!traits().freezes_weights) return {};
    return plan::find_weights(graph, machine_.target);
  }

  void empty_cache() override {
    const std::lock_guard lock(context_.mutex);
    const auto turn = context_.take_turn();
    context_.resize_scratch(0);
    const OnDefaultStream owner(context_.memory);
    context_.weights.clear();
    machine_.free_workspaces();
    machine_.empty_cache();
  }

  void synchronize() override { machine_.synchronize(); }
  void check_not_capturing() const override { machine_.check_not_capturing(); }

 private:
  std::shared_ptr<Prepared> load(const graph::Graph& graph, const Donations& offered) {
    plan::Plan planned = plan::make_plan(graph, offered, machine_.target);
    const std::lock_guard lock(context_.mutex);
    return std::make_shared<Prepared>(Prepared{machine_.load(graph, std::move(planned))});
  }

  FrozenWeights::Recipe recipe_for(const plan::Preparation& preparation) {
    const graph::Graph& graph = preparation.graph;
    const auto program = std::make_shared<BoundProgram>(context_, load(graph, {}), graph::Ints());
    const auto prepare = [this, program, bytes = byte_count(graph[graph.outputs[0]].type)](
                             std::span<void* const> inputs) {
      c10::Storage memory(c10::Storage::use_byte_size_t(), bytes, machine_.allocator);
      void* const output = memory.mutable_data();
      program->run_in_turn({.inputs = inputs, .outputs = {&output, 1}});
      return memory;
    };
    return {serialize_for_session(graph, graph::Sizes::Constants).bytes, preparation.inputs,
            prepare};
  }

  std::shared_ptr<Prepared> load_frozen(const graph::Graph& graph, const Donations& offered,
                                        std::span<const uint64_t> steady) {
    std::unique_lock lock(context_.mutex);
    const int64_t room = context_.weights.room_for(steady);
    lock.unlock();
    const plan::Frozen frozen =
        plan::freeze(graph, machine_.target, {steady.begin(), steady.end()}, room);
    std::shared_ptr<Prepared> prepared = load(frozen.graph, offered);
    for (const plan::Preparation& preparation : frozen.preparations) {
      prepared->recipes.push_back(recipe_for(preparation));
    }
    if (!prepared->recipes.empty()) ++counters().graphs_specialized;
    return prepared;
  }

  Context context_;
  Machine& machine_;
};

}  // namespace

std::unique_ptr<Executor> make_executor(std::unique_ptr<Machine> machine) {
  return std::make_unique<PlanningExecutor>(std::move(machine));
}

}  // namespace torch_ort::runtime::run
