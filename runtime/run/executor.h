#pragma once

// What the executors on the planner share: they plan a graph, freeze its weights, bind it to sizes,
// and find memory for each run. A Machine runs the steps.

#include <c10/core/Allocator.h>

#include <memory>

#include "runtime/run/pass.h"

namespace torch_ort::runtime::run {

// A plan that is ready to run.
class LoadedPlan {
 public:
  virtual ~LoadedPlan() = default;
  virtual const plan::Plan& plan() const = 0;
  // What issues its steps. Each one is called with one set of sizes, and may remember its runs.
  virtual std::function<void(Pass&)> bind() = 0;
  virtual std::vector<std::string> kernel_sources() const { return {}; }
  virtual size_t bytes_held() const = 0;
};

// One thread at a time loads plans and empties the cache. So it is with runs, unless they overlap.
class Machine {
 public:
  virtual ~Machine() = default;
  virtual std::unique_ptr<LoadedPlan> load(const graph::Graph& graph, plan::Plan plan) = 0;
  // Returns the temporary memory that its steps keep between runs.
  virtual void free_workspaces() {}
  // These three are as in Executor.
  virtual void empty_cache() {}
  virtual void synchronize() {}
  virtual void check_not_capturing() const {}

  plan::Target target;
  c10::Device memory = c10::kCPU;
  c10::Allocator* allocator = nullptr;  // of scratch memory and frozen weights
  Traits traits;                        // if runs overlap, each has its own scratch memory
};

std::unique_ptr<Executor> make_executor(std::unique_ptr<Machine> machine);

}  // namespace torch_ort::runtime::run
