#include "runtime/cuda/executor.h"

#include <ATen/Context.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <cstring>
#include <mutex>

#include "runtime/aten_memory.h"
#include "runtime/counters.h"
#include "runtime/cuda/runner.h"

namespace torch_ort::runtime::cuda {
namespace {

// A plan is captured once it has run this often, and has more steps than a replay costs.
constexpr int64_t kRunsUntilHot = 3;
constexpr size_t kFewestStepsToCapture = 3;
constexpr size_t kCapturesPerPlan = 16;

// What all of an executor's programs share. The lock guards every member, and the programs too.
struct Context {
  Context(std::unique_ptr<Driver> opened, std::vector<Compiler> compilers,
          const std::filesystem::path& cache_dir, c10::Device memory)
      : driver(std::move(opened)),
        kernels(*driver, std::move(compilers), cache_dir),
        memory(memory) {}

  char* reserve_scratch(int64_t bytes) {
    if (!scratch || std::cmp_less(scratch.nbytes(), bytes)) {
      scratch = {};  // first, so that the two are never held together
      scratch = {c10::Storage::use_byte_size_t(), bytes, c10::GetAllocator(memory.type())};
    }
    return static_cast<char*>(scratch.mutable_data());
  }

  std::mutex mutex;
  std::unique_ptr<Driver> driver;
  KernelCache kernels;
  c10::Device memory;
  c10::Storage scratch;
};

class PlannedProgram final : public Program {
 public:
  PlannedProgram(Context& context, Plan plan, Kernels kernels)
      : context_(context),
        plan_(std::move(plan)),
        kernels_(std::move(kernels)),
        launches_(std::count_if(plan_.steps.begin(), plan_.steps.end(), [](const Step& step) {
          return std::holds_alternative<Launch>(step.action);
        })) {}

  const Donations& donations() const override { return plan_.donations; }
  std::vector<Lifetime> lifetimes(const graph::Graph& /*graph*/) const override {
    return plan_.lifetimes;
  }
  std::vector<std::string> kernel_sources() const override { return plan_.sources; }

  void run(const Bindings& bindings) override {
    const std::lock_guard lock(context_.mutex);
    const PlainDispatch plain;
    const c10::DeviceGuard device(context_.memory);
    context_.driver->begin_run();
    char* scratch = context_.reserve_scratch(plan_.scratch_bytes);
    upload_header(bindings, scratch);
    issue_steps(bindings, scratch);
    if (const Buffer& status = plan_.status(); status.bytes != 0) {
      bytes_at(bindings.status, status.bytes).copy_(bytes_at(scratch + status.place, status.bytes));
    }
    counters().kernel_launches += launches_;
    counters().kernel_bytes += plan_.kernel_bytes;
    counters().library_calls += std::ssize(plan_.steps) - launches_;
  }

 private:
  at::Tensor bytes_at(void* address, int64_t count) const {
    return bytes_of(borrow(address, count, context_.memory), count);
  }

  // The scalars go to a fixed place, so that a replay sees new ones, and zeros go to the status.
  void upload_header(const Bindings& bindings, char* scratch) const {
    const int64_t bytes = plan_.status().place + plan_.status().bytes;
    if (bytes == 0) return;
    // PyTorch's pinned allocator does not reuse a block while a copy from it is under way.
    c10::Allocator* allocator = context_.memory.is_cuda()
                                    ? at::detail::getCUDAHooks().getPinnedMemoryAllocator()
                                    : c10::GetAllocator(c10::kCPU);
    const c10::Storage header(c10::Storage::use_byte_size_t(), bytes, allocator);
    std::memset(header.mutable_data(), 0, bytes);
    std::copy(bindings.scalars.begin(), bindings.scalars.end(),
              static_cast<int64_t*>(header.mutable_data()));
    bytes_at(scratch, bytes).copy_(bytes_of(header, bytes), /*non_blocking=*/true);
  }

  Work work_at(const Bindings& bindings, char* scratch) const {
    std::vector<int64_t> addresses;
    addresses.reserve(plan_.buffers.size());
    for (const auto& [home, place, bytes] : plan_.buffers) {
      const void* address = nullptr;
      if (home == Buffer::Home::Input) address = bindings.inputs[place];
      if (home == Buffer::Home::Output) address = bindings.outputs[place];
      if (home == Buffer::Home::Scratch) address = scratch + place;
      addresses.push_back(reinterpret_cast<int64_t>(address));
    }
    return [this, addresses = std::move(addresses), scalars = bindings.scalars](bool is_capturing) {
      run_steps(plan_, kernels_, {context_.memory, addresses, scalars, is_capturing});
    };
  }

  // A capture has its addresses baked in, and also the settings by which ATen chose its kernels.
  static std::vector<int64_t> capture_key(const Bindings& bindings, const char* scratch) {
    const at::Context& aten = at::globalContext();
    std::vector<int64_t> key{
        reinterpret_cast<int64_t>(scratch), aten.deterministicAlgorithms(),
        aten.deterministicCuDNN(),
        static_cast<int64_t>(
            aten.float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL)),
        static_cast<int64_t>(aten.float32Precision(at::Float32Backend::CUDA, at::Float32Op::CONV))};
    for (const auto& buffers : {bindings.inputs, bindings.outputs}) {
      for (const void* address : buffers) key.push_back(reinterpret_cast<int64_t>(address));
    }
    return key;
  }

  // PyTorch's caching allocator repeats addresses, and a set that comes a second time is captured.
  void issue_steps(const Bindings& bindings, char* scratch) {
    if (++runs_ < kRunsUntilHot || plan_.steps.size() < kFewestStepsToCapture ||
        !plan_.is_replayable) {
      work_at(bindings, scratch)(/*is_capturing=*/false);
      return;
    }
    std::vector<int64_t> key = capture_key(bindings, scratch);
    std::unique_ptr<Capture>* capture = captures_.find(key);
    if (capture == nullptr) {
      captures_.insert(std::move(key), nullptr);
      work_at(bindings, scratch)(/*is_capturing=*/false);
    } else if (*capture) {
      (*capture)->replay();
    } else {
      *capture = context_.driver->run_and_capture(work_at(bindings, scratch));
      plan_.is_replayable = *capture != nullptr;
      if (*capture && !std::exchange(specialized_, true)) ++counters().graphs_specialized;
    }
  }

  Context& context_;
  Plan plan_;
  Kernels kernels_;
  int64_t launches_;
  int64_t runs_ = 0;
  bool specialized_ = false;
  WordsCache<std::unique_ptr<Capture>> captures_{kCapturesPerPlan};
};

// The CPU's kernel has no dropout, and the GPU's need sm_80.
AttentionSupport attention_support(const std::string& architecture) {
  if (architecture == "host") return AttentionSupport::WithoutDropout;
  return std::stoi(architecture.substr(3)) >= 80 ? AttentionSupport::Full : AttentionSupport::None;
}

class FusingExecutor final : public Executor {
 public:
  FusingExecutor(std::unique_ptr<Driver> driver, std::vector<Compiler> compilers,
                 const std::filesystem::path& cache_dir, c10::Device memory)
      : context_(std::move(driver), std::move(compilers), cache_dir, memory),
        attention_(attention_support(context_.driver->architecture())) {}

  std::unique_ptr<Program> compile(const graph::Graph& graph, const Donations& offered) override {
    Plan plan = make_plan(graph, offered, attention_);
    const std::lock_guard lock(context_.mutex);
    Kernels kernels = context_.kernels.get(plan.sources);
    return std::make_unique<PlannedProgram>(context_, std::move(plan), std::move(kernels));
  }

  void empty_cache() override {
    const std::lock_guard lock(context_.mutex);
    context_.scratch = {};
    if (context_.memory.is_cuda()) c10::getDeviceAllocator(c10::kCUDA)->emptyCache();
  }

 private:
  Context context_;
  AttentionSupport attention_;
};

}  // namespace

std::unique_ptr<Executor> make_gpu_executor(int gpu, const std::filesystem::path& cache_dir) {
  std::unique_ptr<Driver> driver = make_gpu_driver(gpu);
  std::vector compilers{nvrtc_compiler(driver->architecture())};
  return std::make_unique<FusingExecutor>(
      std::move(driver), std::move(compilers), cache_dir,
      c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(gpu)));
}

std::unique_ptr<Executor> make_host_executor(const std::string& nvrtc_architecture,
                                             const std::filesystem::path& cache_dir) {
  std::vector compilers{host_compiler()};
  if (!nvrtc_architecture.empty()) compilers.push_back(nvrtc_compiler(nvrtc_architecture));
  return std::make_unique<FusingExecutor>(make_host_driver(), std::move(compilers), cache_dir,
                                          c10::kCPU);
}

}  // namespace torch_ort::runtime::cuda
