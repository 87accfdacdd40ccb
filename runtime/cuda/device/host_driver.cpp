#include <algorithm>
#include <limits>
#include <map>
#include <mutex>
#include <vector>

#include "runtime/cuda/device/driver.h"
#include "runtime/cuda/device/fibers.h"
#include "runtime/cuda/device/host_shim.h"
#include "runtime/graph/ensure.h"
#include "runtime/support/shared_library.h"

namespace torch_ort::runtime::cuda {
namespace {

// What a GPU allows, from compute capability 7.0 on.
constexpr int64_t kMaxBlocks = std::numeric_limits<int32_t>::max();
constexpr int64_t kMaxThreads = 1024;
constexpr int64_t kMaxSharedBytes = int64_t{48} * 1024;
constexpr size_t kMaxParameterBytes = 32764;

void check_limits(const Geometry& geometry, size_t parameter_bytes) {
  ensure(geometry.blocks >= 1 && geometry.blocks <= kMaxBlocks, "a GPU would refuse this grid");
  ensure(geometry.threads_x >= 1 && geometry.threads_y >= 1 &&
             geometry.threads_x * geometry.threads_y <= kMaxThreads,
         "a GPU would refuse this block");
  ensure(geometry.shared_bytes <= kMaxSharedBytes, "a GPU would refuse this much shared memory");
  ensure(parameter_bytes <= kMaxParameterBytes, "a GPU would refuse this many parameters");
}

struct Update {
  Geometry geometry;
  std::vector<int64_t> changes;
};

// The replay that this thread is in.
struct Replay {
  const std::map<size_t, Update>& updates;
  size_t launches = 0;
};
thread_local Replay* current_replay = nullptr;

class HostKernel final : public Kernel {
 public:
  explicit HostKernel(const std::filesystem::path& binary)
      : library_(binary, "a compiled kernel cannot be loaded"),
        entry_(library_.function<void(HostThread*, const void*)>("fused")),
        parameter_bytes_(library_.function<size_t()>("parameter_bytes")()) {}

  void launch(const Geometry& geometry, std::span<const int64_t> parameters) const override {
    const size_t index = current_replay != nullptr ? current_replay->launches++ : 0;
    if (current_replay == nullptr || !current_replay->updates.contains(index)) {
      run(geometry, parameters);
      return;
    }
    auto [grid, updated] = current_replay->updates.at(index);
    ensure(updated.size() == parameters.size(), "an update is for another kernel");
    std::ranges::transform(updated, parameters, updated.begin(), std::plus());
    run(grid, updated);
  }

 private:
  void run(const Geometry& geometry, std::span<const int64_t> parameters) const {
    check_limits(geometry, parameters.size_bytes());
    ensure(parameters.size_bytes() == parameter_bytes_, "a kernel got the wrong parameters");
    // The fibers, and each kernel's idea of the current thread, are global.
    static std::mutex mutex;
    const std::lock_guard lock(mutex);

    const auto width = static_cast<unsigned>(geometry.threads_x);
    const auto height = static_cast<unsigned>(geometry.threads_y);
    const auto threads = static_cast<int>(width * height);
    constexpr char kUntouched = 0x5a;
    std::vector<char> shared(geometry.shared_bytes + kMaxSharedBytes, kUntouched);
    std::vector<unsigned> mailboxes(threads);
    HostThread state{{},         {},   {width, height}, shared.data(), mailboxes.data(), sync_warp,
                     sync_block, false};
    const auto select = [&](int thread) { state.thread = {thread % width, thread / width}; };
    const auto body = [&] { entry_(&state, parameters.data()); };

    // Backwards, since a GPU promises no order and forwards is the one that hides mistakes.
    for (int64_t block = geometry.blocks - 1; block >= 0; --block) {
      state.block = {static_cast<unsigned>(block), 0};
      if (geometry.shared_bytes != 0) {
        run_block(threads, select, body);
        continue;
      }
      for (state.thread = {0, 0}; state.thread.x < width; ++state.thread.x) body();
    }
    ensure(!state.misaligned, "a kernel made a misaligned vector access");
    ensure(std::all_of(shared.begin() + geometry.shared_bytes, shared.end(),
                       [](char byte) { return byte == kUntouched; }),
           "a kernel wrote past its shared memory");
  }

  SharedLibrary library_;
  void (*entry_)(HostThread*, const void*);
  size_t parameter_bytes_;
};

// The work holds the addresses that it was made with, just as a CUDA graph does.
class HostCapture final : public Capture {
 public:
  HostCapture(Work work, bool updates_fail) : work_(std::move(work)), updates_fail_(updates_fail) {}

  void replay() override {
    Replay replay{updates_};
    const std::unique_ptr<Replay, void (*)(Replay*)> leave(
        current_replay = &replay, [](Replay* /*ended*/) { current_replay = nullptr; });
    work_();
  }

  void update(size_t launch, const Geometry& geometry, std::span<const int64_t> changes) override {
    if (updates_fail_) throw std::runtime_error("the option 'updates' is 'fail'");
    updates_[launch] = {geometry, {changes.begin(), changes.end()}};
  }

 private:
  Work work_;
  bool updates_fail_;
  std::map<size_t, Update> updates_;
};

class HostDriver final : public Driver {
 public:
  explicit HostDriver(Failures failures) : failures_(failures) {}

  std::string architecture() const override { return "host"; }

  std::shared_ptr<const Kernel> load(const std::filesystem::path& binary) override {
    return std::make_shared<HostKernel>(binary);
  }

  std::unique_ptr<Capture> capture(Work work, int64_t /*library_bytes*/) override {
    if (failures_.captures) throw std::runtime_error("the option 'captures' is 'fail'");
    return std::make_unique<HostCapture>(std::move(work), failures_.updates);
  }

 private:
  Failures failures_;
};

}  // namespace

std::unique_ptr<Driver> make_host_driver(Failures failures) {
  return std::make_unique<HostDriver>(failures);
}

}  // namespace torch_ort::runtime::cuda
