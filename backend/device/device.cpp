#include "backend/device/device.h"

#include <ATen/Context.h>

#include <array>

#include "backend/device/checker.h"
#include "backend/engine/settings.h"
#include "backend/lazy/capture.h"
#include "backend/torch_ort.h"
#include "runtime/aten/memory.h"
#include "runtime/ort/executor.h"

namespace torch_ort {
namespace backend {
namespace {

thread_local c10::DeviceIndex current_index = 0;

// Tapes are never destroyed: tensors may outlive any static object.
struct Devices {
  std::mutex mutex;
  std::array<Engine*, kMaxDevices> chosen{};
  std::array<std::atomic<Tape*>, kMaxDevices> tapes{};
};

Devices& devices() {
  static Devices instance;
  return instance;
}

std::string default_executor(int64_t index) {
  if (!settings().executor.empty()) return settings().executor;
  return default_executor_in(index < gpu_count() ? c10::kCUDA : c10::kCPU);
}

template <class Action>
void for_each_tape(Action action) {
  if (is_in_bad_fork()) return;  // where a cpu model may still be trained
  for (Tape* tape : devices().tapes) {
    if (tape != nullptr) action(*tape);
  }
}

}  // namespace

c10::DeviceIndex current_device() { return current_index; }

void set_current_device(int64_t index) {
  check_device_index(index);
  current_index = static_cast<c10::DeviceIndex>(index);
}

void choose_device(int64_t index) {
  set_current_device(index);
  if (index >= gpu_count() || is_in_bad_fork() || memory_type_of(executor(index)) != c10::kCUDA)
    return;
  at::globalContext().lazyInitDevice(c10::kCUDA);
  c10::impl::getDeviceGuardImpl(c10::kCUDA)->setDevice({c10::kCUDA, current_index});
}

int64_t device_count() {
  const std::lock_guard lock(devices().mutex);
  int64_t count =
      std::clamp<int64_t>(gpu_count() != 0 ? gpu_count() : settings().local_ranks, 1, kMaxDevices);
  for (int64_t index = count; index < kMaxDevices; ++index) {
    if (devices().chosen.at(index) != nullptr) count = index + 1;
  }
  return count;
}

Tape& tape_of(int64_t index) {
  check_not_in_bad_fork();
  check_device_index(index);
  std::atomic<Tape*>& tape = devices().tapes.at(index);
  if (tape == nullptr) {
    const std::lock_guard lock(devices().mutex);
    Engine*& engine = devices().chosen.at(index);
    if (engine == nullptr) {
      engine = &engine_for(default_executor(index), static_cast<c10::DeviceIndex>(index));
    }
    if (tape == nullptr) {
      tape = new Tape(*engine, settings().check ? std::make_unique<Checker>(*engine) : nullptr);
    }
  }
  return *tape;
}

void begin_optimizer_step() {
  const Capture* capture = Capture::of_this_thread();
  if (capture != nullptr && capture->runs_ops()) Capture::refuse("an optimizer took a step");
  for_each_tape([](Tape& tape) { tape.begin_long_trace("an optimizer step began"); });
}

void end_optimizer_step() {
  for_each_tape([](Tape& tape) { tape.flush("an optimizer step ended"); });
}

void verify_checks(std::string_view reason) {
  for_each_tape([&](Tape& tape) { tape.verify(reason); });
}

void begin_replacing_buffer() {
  for_each_tape(
      [](Tape& tape) { tape.verify_in_training("a module's buffer was to be replaced"); });
}

void empty_caches() {
  for_each_tape([](Tape& tape) { tape.engine().executor->empty_cache(); });
}

at::Tensor materialize(const at::Tensor& tensor, Access access, std::string_view reason) {
  if (access == Access::Write) stop_sharing_clones(tensor.storage());
  LazyStorage& storage = lazy_storage(tensor);
  TORCH_CHECK(extent_in_bytes(tensor) <= storage.bytes, "a tensor of sizes ", tensor.sizes(),
              " is out of bounds for its storage of ", storage.bytes, " bytes");
  return runtime::tensor_on(tape_of(storage.device).materialize(storage, access, reason), tensor);
}

at::Tensor read(const at::Tensor& tensor) {
  Capture* capture = Capture::of_this_thread();
  if (capture == nullptr || !capture->admits_read(tensor)) return materialize(tensor);
  try {
    at::Tensor values = materialize(tensor, Access::Guard);
    capture->note_read(tensor, values);
    return values;
  } catch (...) {
    Capture::refuse("a read raised an error");  // which the program may catch
    throw;
  }
}

}  // namespace backend

void set_onnxruntime_library(const std::string& path) { runtime::ort::set_library_path(path); }

void add_provider_library(const std::string& path) { runtime::ort::add_provider_library(path); }

void set_device(int64_t index, const std::string& executor, const runtime::Options& options) {
  backend::check_device_index(index);
  backend::Engine& engine =
      backend::engine_for(executor, static_cast<c10::DeviceIndex>(index), options);
  const std::lock_guard lock(backend::devices().mutex);
  backend::Engine*& chosen = backend::devices().chosen.at(index);
  TORCH_CHECK(backend::devices().tapes.at(index) == nullptr || chosen == &engine, "ort:", index,
              " is already in use with the executor '", chosen->name,
              "'; call set_device before the device's first use");
  chosen = &engine;
}

std::string executor(int64_t index) {
  backend::check_device_index(index);
  const std::lock_guard lock(backend::devices().mutex);
  const backend::Engine* chosen = backend::devices().chosen.at(index);
  if (chosen != nullptr) return chosen->name;
  std::string name = backend::default_executor(index);
  backend::check_executor_name(name);
  return name;
}

void synchronize(int64_t index) {
  backend::check_device_index(index);
  if (backend::devices().tapes.at(index) == nullptr) return;
  backend::Tape& tape = backend::tape_of(index);
  tape.flush("synchronize() was called");
  tape.engine().executor->synchronize();
  tape.verify("synchronize() was called");
}

}  // namespace torch_ort
