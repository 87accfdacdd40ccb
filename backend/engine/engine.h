#pragma once

#include <c10/core/Device.h>
#include <c10/core/Storage.h>

#include <memory>
#include <string>

#include "runtime/executor.h"

namespace torch_ort::backend {

using runtime::Traits;

// These two describe an executor that need not exist yet.
Traits traits_of(const std::string& executor);
c10::DeviceType memory_type_of(const std::string& executor);
// The name of the executor that computes in this kind of memory by default.
std::string default_executor_in(c10::DeviceType memory);

// An executor, with the device whose memory it computes in. Engines last as long as the process.
struct Engine {
  std::string name;
  c10::Device memory;
  std::unique_ptr<runtime::Executor> executor;
  c10::Allocator* allocator = nullptr;  // if it is not PyTorch's own for that device

  const Traits& traits() const { return executor->traits(); }
  c10::Storage allocate(size_t bytes) const;
  // The bytes by which an address is past one at which the executor can take an input.
  int64_t misalignment(const void* address) const {
    return reinterpret_cast<int64_t>(address) & (traits().input_alignment - 1);
  }
};

int64_t gpu_count();

// Whether this process was forked from one that had an engine, whose threads it then lacks.
bool is_in_bad_fork();
void check_not_in_bad_fork();

// Raises c10::OutOfMemoryError if that is what the error means. Each allocator has its own way.
void raise_if_out_of_memory(const std::exception& error);

// Raises an error that lists the valid names, unless this is one.
void check_executor_name(const std::string& name);

// `gpu` is the one that the "cuda" executor is to use.
Engine& engine_for(const std::string& name, c10::DeviceIndex gpu,
                   const runtime::Options& options = {});

}  // namespace torch_ort::backend
