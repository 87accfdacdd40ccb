#pragma once

#include <c10/core/Device.h>
#include <c10/core/Storage.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime/executor.h"

namespace torch_ort::backend {

// All that the rest of the backend knows of an executor. cuda-host has the traits of cuda, so that
// it is given the graphs that a GPU would be.
struct Traits {
  bool is_asynchronous = false;  // the host goes on while a graph runs
  bool fuses_dropout = false;    // into attention
  bool recomputes = false;       // it gains when a backward graph computes cheap values again
};

Traits traits_of(const std::string& executor);

// An executor, with the device whose memory it computes in. Engines last as long as the process.
struct Engine {
  std::string name;
  c10::Device memory;
  std::unique_ptr<runtime::Executor> executor;
  c10::Allocator* allocator = nullptr;  // if it is not PyTorch's own for that device

  Traits traits() const { return traits_of(name); }
  c10::Storage allocate(size_t bytes) const;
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

// A graph that an engine has compiled.
class Executable {
 public:
  struct Results {
    std::vector<c10::Storage> outputs;  // null for one that was written over its donated input
    c10::Storage status;                // null if the graph has no checks
  };

  Executable(Engine& engine, graph::Graph graph, const runtime::Donations& offered = {});

  Results run(std::span<void* const> inputs, std::span<const int64_t> scalars,
              std::span<const uint64_t> stamps) const;
  const std::shared_ptr<const graph::Graph>& graph() const { return graph_; }
  const runtime::Program& program() const { return *program_; }

 private:
  Engine& engine_;
  std::shared_ptr<const graph::Graph> graph_;
  std::unique_ptr<runtime::Program> program_;
  std::vector<int64_t> output_bytes_;
  bool is_deterministic_ = false;  // whether any of its ops was called under that setting
};

}  // namespace torch_ort::backend
