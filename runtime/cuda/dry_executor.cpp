#include "runtime/cuda/dry_executor.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cstring>
#include <ctime>

#include "runtime/cuda/device/files.h"
#include "runtime/cuda/dry_memory.h"
#include "runtime/cuda/executor.h"
#include "runtime/library/library.h"

namespace torch_ort::runtime::cuda {
namespace {

using namespace graph;

constexpr int64_t kMostSmallElements = 1 << 16;

int64_t processor_nanoseconds() {
  timespec now{};
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

auto count_as_computing() {
  return c10::make_scope_exit([start = processor_nanoseconds()] {
    dry_totals().computing_nanoseconds += processor_nanoseconds() - start;
  });
}

class DryDriver final : public Driver {
 public:
  std::string architecture() const override { return "sm_90"; }
  std::shared_ptr<const Kernel> load(const std::filesystem::path& /*binary*/) override {
    return nullptr;
  }

  std::unique_ptr<Capture> capture(Work work, int64_t /*library_bytes*/) override {
    struct Timed final : Capture {
      void replay() override { dry_totals().library_nanoseconds += nanoseconds; }
      void update(size_t /*launch*/, const Geometry& /*geometry*/,
                  std::span<const int64_t> /*changes*/) override {}

      int64_t nanoseconds = 0;
    };
    auto capture = std::make_unique<Timed>();
    const int64_t before = dry_totals().library_nanoseconds;
    work();
    capture->nanoseconds = dry_totals().library_nanoseconds.exchange(before) - before;
    return capture;
  }
};

void count_steps(const KernelPlan& plan, const Kernels& /*kernels*/, const Piece& piece,
                 Pass& pass) {
  dry_totals().launches += static_cast<int64_t>(piece.end_launch - piece.first_launch);
  for (size_t step = piece.first_step; step < piece.end_step; ++step) {
    const auto* call = std::get_if<plan::LibraryCall>(&plan.steps[step]);
    if (call == nullptr) continue;
    ++dry_totals().library_calls;
    dry_totals().library_nanoseconds +=
        std::max(call->bytes.evaluate(pass.sizes) / kH100BytesPerNanosecond,
                 call->flops.evaluate(pass.sizes) / kH100FlopsPerNanosecond);
  }
}

// The parts of a graph that give some of its outputs. All sizes share them: to copy the whole graph
// for each would empty the processor's caches, and so slow the work that is on the clock.
class Subgraphs {
 public:
  explicit Subgraphs(const Graph& whole) : whole_(whole) {}

  const Graph& whole() const { return whole_; }

  const Graph& giving(const std::vector<size_t>& outputs) {
    const std::lock_guard lock(mutex_);
    const auto [entry, is_new] = parts_.try_emplace(outputs, whole_);
    Graph& part = entry->second;
    if (is_new) {
      part.outputs.clear();
      for (const size_t output : outputs) part.outputs.push_back(whole_.outputs[output]);
      prune(part);
    }
    return part;
  }

 private:
  const Graph& whole_;
  std::mutex mutex_;
  std::map<std::vector<size_t>, Graph> parts_;
};

// Computes those outputs of a graph that are cheap, and whose inputs are real.
class RealValues {
 public:
  RealValues(Executor& reference, std::shared_ptr<Subgraphs> parts, Ints sizes)
      : reference_(reference),
        parts_(std::move(parts)),
        graph_(parts_->whole()),
        sizes_(std::move(sizes)) {}

  void compute(const Bindings& bindings) {
    const std::vector<size_t> chosen = choose_outputs(bindings);
    // An output may be on the memory of an input, so the results go there only at the end.
    std::vector<c10::DataPtr> results;
    std::vector<void*> addresses;
    for (const size_t output : chosen) {
      results.push_back(c10::GetAllocator(c10::kCPU)->allocate(bytes(type_of(output))));
      addresses.push_back(results.back().get());
    }
    if (!chosen.empty()) {
      program_for(chosen).run({bindings.inputs, addresses, bindings.scalars, bindings.status});
    }
    auto result = addresses.begin();
    for (size_t output = 0; output < graph_.outputs.size(); ++output) {
      const bool is_real = std::ranges::binary_search(chosen, output);
      const TensorType& type = type_of(output);
      DryMemory::get().set_real(bindings.outputs[output], is_real);
      if (is_real) {
        std::memcpy(bindings.outputs[output], *result++, bytes(type));
      } else if (is_small(type)) {
        std::memset(bindings.outputs[output], 0, bytes(type));
      }
    }
  }

 private:
  const TensorType& type_of(size_t output) const { return graph_[graph_.outputs[output]].type; }

  int64_t elements(const TensorType& type) const {
    int64_t count = 1;
    for (const Dim& size : type.shape) count *= size.evaluate(sizes_);
    return count;
  }
  int64_t bytes(const TensorType& type) const { return elements(type) * info(type.dtype).bytes; }
  bool is_small(const TensorType& type) const { return elements(type) <= kMostSmallElements; }

  std::vector<size_t> choose_outputs(const Bindings& bindings) const {
    std::vector<bool> is_real(graph_.size());
    auto input = bindings.inputs.begin();
    for (ValueId id = 0; id < graph_.size(); ++id) {
      const Node& node = graph_[id];
      const library::Entry* call = library::find_entry(node.op);
      const bool is_costly = (call != nullptr && call->planning.flops != nullptr) ||
                             (node.op == Op::Philox && !is_small(node.type));
      is_real[id] = node.op == Op::Input
                        ? DryMemory::get().is_real(*input++)
                        : !is_costly && std::ranges::all_of(node.inputs, [&](ValueId operand) {
                            return is_real[operand];
                          });
    }
    std::vector<size_t> chosen;
    for (size_t output = 0; output < graph_.outputs.size(); ++output) {
      const TensorType& type = type_of(output);
      if (is_real[graph_.outputs[output]] && (!is_floating(type.dtype) || is_small(type))) {
        chosen.push_back(output);
      }
    }
    return chosen;
  }

  Program& program_for(const std::vector<size_t>& chosen) {
    std::unique_ptr<Program>& program = programs_[chosen];
    if (!program) program = reference_.compile(evaluate(parts_->giving(chosen), sizes_), {});
    return *program;
  }

  Executor& reference_;
  std::shared_ptr<Subgraphs> parts_;
  const Graph& graph_;
  Ints sizes_;
  std::map<std::vector<size_t>, std::unique_ptr<Program>> programs_;
};

class DryProgram final : public Program {
 public:
  DryProgram(std::unique_ptr<Program> planned, std::unique_ptr<RealValues> values)
      : planned_(std::move(planned)), values_(std::move(values)) {}
  DryProgram(const DryProgram&) = delete;
  DryProgram& operator=(const DryProgram&) = delete;

  ~DryProgram() override {
    const auto timer = count_as_computing();
    values_.reset();
  }

  const Donations& donations() const override { return planned_->donations(); }
  std::vector<Lifetime> lifetimes(const Graph& graph) const override {
    return planned_->lifetimes(graph);
  }
  std::vector<std::string> kernel_sources() const override { return planned_->kernel_sources(); }
  size_t bytes_held() const override { return planned_->bytes_held(); }

  void run(const Bindings& bindings) override {
    planned_->run(bindings);
    const auto timer = count_as_computing();
    const std::lock_guard lock(mutex_);
    values_->compute(bindings);
  }

 private:
  std::unique_ptr<Program> planned_;
  std::mutex mutex_;
  std::unique_ptr<RealValues> values_;
};

class GeneralDryProgram final : public GeneralProgram {
 public:
  GeneralDryProgram(std::unique_ptr<GeneralProgram> planned, Executor& reference,
                    const Graph& graph)
      : planned_(std::move(planned)),
        reference_(reference),
        parts_(std::make_shared<Subgraphs>(graph)) {}

  std::unique_ptr<Program> bind(const Ints& values) const override {
    return std::make_unique<DryProgram>(planned_->bind(values),
                                        std::make_unique<RealValues>(reference_, parts_, values));
  }
  size_t bytes_held() const override { return planned_->bytes_held(); }

 private:
  std::unique_ptr<GeneralProgram> planned_;
  Executor& reference_;
  std::shared_ptr<Subgraphs> parts_;
};

// The reference, which computes the values that a program may branch on, has no kernels of
// PyTorch's.
Traits dry_traits(Traits traits) {
  traits.calls_kernels = false;
  return traits;
}

class DryExecutor final : public Executor {
 public:
  DryExecutor(std::unique_ptr<Executor> planning, std::unique_ptr<Executor> reference)
      : Executor(dry_traits(planning->traits())),
        planning_(std::move(planning)),
        reference_(std::move(reference)) {}

  std::unique_ptr<Program> compile(const Graph& graph, const Donations& offered) override {
    return compile_general(graph, offered, {})->bind({});
  }

  std::unique_ptr<GeneralProgram> compile_general(const Graph& graph, const Donations& offered,
                                                  std::span<const uint64_t> steady) override {
    return std::make_unique<GeneralDryProgram>(planning_->compile_general(graph, offered, steady),
                                               *reference_, graph);
  }

  std::vector<size_t> find_weights(const Graph& graph) const override {
    return planning_->find_weights(graph);
  }

  void empty_cache() override { planning_->empty_cache(); }

 private:
  std::unique_ptr<Executor> planning_;
  std::unique_ptr<Executor> reference_;
};

}  // namespace

DryTotals& dry_totals() {
  static DryTotals instance;
  return instance;
}

std::unique_ptr<Executor> make_dry_executor(std::unique_ptr<Executor> reference,
                                            const std::filesystem::path& cache_dir) {
  const Compiler nothing{"// not compiled\n",
                         [](const std::string& /*text*/, const std::filesystem::path& binary) {
                           write_file(binary, "");
                         }};
  return std::make_unique<DryExecutor>(make_executor({.driver = std::make_unique<DryDriver>(),
                                                      .compilers = {nothing},
                                                      .cache_dir = cache_dir,
                                                      .allocator = &DryMemory::get(),
                                                      .issue_steps = count_steps}),
                                       std::move(reference));
}

}  // namespace torch_ort::runtime::cuda
