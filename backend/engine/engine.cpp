#include "backend/engine/engine.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <c10/core/DeviceGuard.h>
#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <tuple>

#include "backend/engine/settings.h"
#include "runtime/cpu/executor.h"
#include "runtime/cuda/dry_executor.h"
#include "runtime/cuda/dry_memory.h"
#include "runtime/cuda/executor.h"
#include "runtime/ort/executor.h"

namespace torch_ort::backend {
namespace {

bool forked = false;

bool contains(const std::vector<std::string>& names, const std::string& name) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

void check_option_names(const std::string& executor, const runtime::Options& options,
                        const std::vector<std::string>& valid) {
  for (const auto& [name, value] : options) {
    TORCH_CHECK_VALUE(contains(valid, name), "the executor '", executor, "' has no option '", name,
                      "'; it takes ", valid.empty() ? "none" : c10::Join(", ", valid));
  }
}

// A new buffer costs a fault for each of its pages, and large pages are 512 times fewer.
void ask_for_large_pages(void* buffer, size_t bytes) {
  constexpr size_t kLargePage = size_t{1} << 21;
  if (std::align(kLargePage, kLargePage, buffer, bytes) == nullptr) return;
  madvise(buffer, bytes - bytes % kLargePage, MADV_HUGEPAGE);
}

// Whether an option that has two values has the one that is not its default.
bool is_switched(const runtime::Options& options, const std::string& name, const std::string& usual,
                 const std::string& other) {
  const std::string& value = options.contains(name) ? options.at(name) : usual;
  TORCH_CHECK_VALUE(value == usual || value == other, "the option '", name, "' must be '", usual,
                    "' or '", other, "', but it is '", value, "'");
  return value == other;
}

Engine make_ort_engine(const std::string& provider, c10::DeviceIndex /*gpu*/,
                       const runtime::Options& options) {
  return {provider, c10::kCPU,
          runtime::ort::make_executor(
              {provider, options, at::get_num_threads(), settings().profile_dir})};
}

Engine make_ort_cpu_engine(const std::string& provider, c10::DeviceIndex gpu,
                           const runtime::Options& options) {
  check_option_names(provider, options, {});
  return make_ort_engine(provider, gpu, options);
}

Engine make_cpu_engine(const std::string& name, c10::DeviceIndex /*gpu*/,
                       const runtime::Options& options) {
  check_option_names(name, options, {});
  return {name, c10::kCPU, runtime::cpu::make_executor(settings().profile_dir)};
}

// The options that cuda and cuda-host share, and those of one of them.
runtime::cuda::Choices read_choices(const std::string& executor, const runtime::Options& options,
                                    std::vector<std::string> names) {
  const auto is_other = [&](const char* name, const char* usual, const char* other) {
    names.emplace_back(name);
    return is_switched(options, name, usual, other);
  };
  const runtime::cuda::Choices choices{
      .updates_replays = !is_other("replays", "updated", "fixed"),
      .generates_thin_products = !is_other("thin_products", "generated", "library"),
      .freezes_weights = !is_other("weights", "frozen", "plain"),
      .fuses_epilogues = is_other("epilogues", "generated", "library"),
      .writes_results_directly = is_other("results", "copied", "direct"),
      .attends_by_cudnn = is_other("attention", "aten", "cudnn"),
      .recurs_by_cudnn = !is_other("recurrences", "cudnn", "loop")};
  check_option_names(executor, options, names);
  return choices;
}

Engine make_gpu_engine(const std::string& name, c10::DeviceIndex gpu,
                       const runtime::Options& options) {
  namespace cuda = runtime::cuda;
  const cuda::Choices choices = read_choices(name, options, {});
  TORCH_CHECK(gpu < gpu_count(), "the executor 'cuda' needs GPU ", int{gpu}, ", but PyTorch sees ",
              gpu_count(), "; 'cuda-host' runs the same kernels without one");
  at::globalContext().lazyInitDevice(c10::kCUDA);
  const c10::Device memory(c10::kCUDA, gpu);
  std::unique_ptr<cuda::Driver> driver = cuda::make_gpu_driver(gpu);
  const cuda::Compiler compiler = cuda::nvrtc_compiler(driver->architecture());
  return {name, memory,
          cuda::make_executor({.driver = std::move(driver),
                               .compilers = {compiler},
                               .cache_dir = settings().cache_dir,
                               .memory = memory,
                               .captures = !settings().no_capture,
                               .choices = choices})};
}

Engine make_host_engine(const std::string& name, c10::DeviceIndex gpu,
                        const runtime::Options& options) {
  namespace cuda = runtime::cuda;
  const cuda::Choices choices =
      read_choices(name, options, {"nvrtc", "captures", "updates", "run"});
  if (is_switched(options, "run", "real", "dry")) {
    TORCH_CHECK_VALUE(options.size() == 1, "a dry run takes no other option");
    return {name, c10::kCPU,
            cuda::make_dry_executor(make_ort_engine(runtime::ort::kCpuProvider, gpu, {}).executor,
                                    settings().cache_dir),
            &cuda::DryMemory::get()};
  }
  std::vector compilers{cuda::host_compiler()};
  if (options.contains("nvrtc") && !options.at("nvrtc").empty()) {
    compilers.push_back(cuda::nvrtc_compiler(options.at("nvrtc")));
  }
  const cuda::Failures failures{is_switched(options, "captures", "succeed", "fail"),
                                is_switched(options, "updates", "succeed", "fail")};
  return {name, c10::kCPU,
          cuda::make_executor({.driver = cuda::make_host_driver(failures),
                               .compilers = std::move(compilers),
                               .cache_dir = settings().cache_dir,
                               .captures = !settings().no_capture,
                               .choices = choices})};
}

struct ExecutorRow {
  std::string_view name;
  c10::DeviceType memory;
  Traits traits;
  Engine (*make)(const std::string& name, c10::DeviceIndex gpu, const runtime::Options& options);
  bool is_provider = false;  // of ONNX Runtime's, which a build or a machine may lack
};

// The first row for a kind of memory is its default. The last stands for every other name.
constexpr std::array<ExecutorRow, 5> kExecutors{{
    {"cpu", c10::kCPU, runtime::cpu::kTraits, make_cpu_engine},
    {"cuda", c10::kCUDA, runtime::cuda::kTraits, make_gpu_engine},
    {"cuda-host", c10::kCPU, runtime::cuda::kTraits, make_host_engine},
    {runtime::ort::kCpuProvider, c10::kCPU, {}, make_ort_cpu_engine, true},
    {"", c10::kCPU, {}, make_ort_engine, true},
}};

const ExecutorRow& row_of(std::string_view name) {
  const auto* row = std::ranges::find(kExecutors, name, &ExecutorRow::name);
  return row != kExecutors.end() ? *row : kExecutors.back();
}

}  // namespace

Traits traits_of(const std::string& executor) { return row_of(executor).traits; }

c10::DeviceType memory_type_of(const std::string& executor) { return row_of(executor).memory; }

std::string default_executor_in(c10::DeviceType memory) {
  const auto* row = std::ranges::find(kExecutors, memory, &ExecutorRow::memory);
  ensure(row != kExecutors.end(), "no executor computes in this kind of memory");
  return std::string(row->name);
}

c10::Storage Engine::allocate(size_t bytes) const try {
  c10::OptionalDeviceGuard guard;
  if (memory.is_cuda()) guard.reset_device(memory);
  c10::Storage storage(c10::Storage::use_byte_size_t(), static_cast<int64_t>(bytes),
                       allocator != nullptr ? allocator : c10::GetAllocator(memory.type()),
                       /*resizable=*/true);
  if (memory.is_cpu() && allocator == nullptr) ask_for_large_pages(storage.mutable_data(), bytes);
  return storage;
} catch (const std::exception& error) {
  raise_if_out_of_memory(error);
  throw;
}

bool is_in_bad_fork() { return forked; }

void check_not_in_bad_fork() {
  TORCH_CHECK(!forked,
              "torch_ort cannot run in a process that was forked after its first use. Start "
              "workers with the 'spawn' method, or give them only cpu tensors");
}

void raise_if_out_of_memory(const std::exception& error) {
  const auto* own = dynamic_cast<const c10::Error*>(&error);
  const std::string_view message = own != nullptr ? own->what_without_backtrace() : error.what();
  for (const char* sign :
       {"can't allocate memory", "Failed to allocate memory", "bad_alloc", "_ALLOC_FAILED"}) {
    TORCH_CHECK_WITH(OutOfMemoryError, message.find(sign) == std::string_view::npos,
                     "torch_ort is out of memory: ", message);
  }
}

int64_t gpu_count() { return at::detail::getCUDAHooks().deviceCount(); }

void check_executor_name(const std::string& name) {
  if (!row_of(name).is_provider) return;
  std::vector<std::string> valid;
  for (const ExecutorRow& row : kExecutors) {
    if (!row.is_provider) valid.emplace_back(row.name);
  }
  runtime::ort::check_not_refused(name, at::get_num_threads());
  for (std::string& provider : runtime::ort::available_providers(at::get_num_threads())) {
    valid.push_back(std::move(provider));
  }
  TORCH_CHECK_VALUE(contains(valid, name), "unknown executor '", name, "'; the valid ones are ",
                    c10::Join(", ", valid));
}

Engine& engine_for(const std::string& name, c10::DeviceIndex gpu, const runtime::Options& options) {
  using Key = std::tuple<std::string, c10::DeviceIndex, runtime::Options>;
  static std::mutex mutex;
  // Never destroyed, because the CUDA driver may shut down first.
  static auto* engines = new std::map<Key, Engine>();

  check_not_in_bad_fork();
  const std::lock_guard lock(mutex);
  const ExecutorRow& row = row_of(name);
  const Key key{name, row.memory == c10::kCUDA ? gpu : c10::DeviceIndex{0}, options};
  if (const auto found = engines->find(key); found != engines->end()) return found->second;
  if (engines->empty()) pthread_atfork(nullptr, nullptr, [] { forked = true; });
  check_executor_name(name);
  return engines->emplace(key, row.make(name, gpu, options)).first->second;
}

}  // namespace torch_ort::backend
