#pragma once

#include <ATen/core/Tensor.h>

#include "backend/lazy/tape.h"
#include "runtime/aten/memory.h"
#include "runtime/aten/streams.h"

namespace torch_ort::backend {

// This thread's.
c10::DeviceIndex current_device();
void set_current_device(int64_t index);
// For the program's own choice. Its GPU also becomes CUDA's current device, which NCCL goes by.
void choose_device(int64_t index);
// One for each GPU, or without any for each of torchrun's local ranks, and more if a higher index
// has been used.
int64_t device_count();

// The first call for a device binds it to its executor.
Tape& tape_of(int64_t index);
inline Tape& tape_of(const at::Tensor& tensor) { return tape_of(tensor.device().index()); }

// Hold one while PyTorch's kernels work on the memory that materialize() gives for a device.
struct NativeWork {
  explicit NativeWork(c10::Device device) : stream(memory_of(device)) {}

  // Leaving a stream that is being captured would fail in CUDA's words, so that is refused first.
  static c10::Device memory_of(c10::Device device) {
    if (!device.is_privateuseone()) return c10::kCPU;
    const Engine& engine = tape_of(device.index()).engine();
    engine.executor->check_not_capturing();
    return engine.memory;
  }

  runtime::PlainDispatch plain;
  runtime::OnDefaultStream stream;
};

// An optimizer step is a trace of its own, so that each parameter's update is one kernel part and
// every training step is cut alike.
void begin_optimizer_step();
void end_optimizer_step();
// These raise if a check that no one has looked at fails, on any device.
void verify_checks(std::string_view reason);
void begin_replacing_buffer();
void empty_caches();

// Brings an "ort" tensor up to date, and returns a cpu or cuda tensor on the same memory.
at::Tensor materialize(const at::Tensor& tensor, Access access = Access::Read,
                       std::string_view reason = "a value was read");
// The same, for the program's own look at the values. A recording can repeat that as a guard.
at::Tensor read(const at::Tensor& tensor);

}  // namespace torch_ort::backend
