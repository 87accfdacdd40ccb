#pragma once

#include <ATen/core/Tensor.h>

#include <mutex>
#include <vector>

#include "backend/engine/plan_cache.h"

namespace torch_ort::backend {

// The memory that a graph reads a tensor from: its own elements if it is dense, and else its
// storage. It starts a few elements early where the executor needs an aligned address.
struct Window {
  Window(const at::Tensor& x, const Engine& engine);
  // Whether a graph can read the tensor where it is.
  static bool exists(const at::Tensor& x, const Engine& engine);

  const void* start;
  int64_t count;
  int64_t offset;
};

// One call of a lowered FX graph, as the plan cache takes it.
struct GraphCall {
  GraphCall(const std::vector<at::Tensor>& inputs, std::vector<int64_t> symbols,
            const Engine& engine);
  // For an input that has been appended since.
  void describe(const at::Tensor& x, const Engine& engine);

  const std::vector<at::Tensor>& inputs;
  size_t symbol_count;
  graph::Ints structure;
  graph::Ints integers;  // the symbols, and then the layout of each input
};

// A lowered FX graph, with its plans for the sizes and layouts that it is called with.
class GraphPlans {
 public:
  GraphPlans(Engine& engine, graph::Graph graph, Ops ops)
      : graph_(std::move(graph)), ops_(std::move(ops)), plans_(engine) {}

  const graph::Graph& graph() const { return graph_; }
  // `stamps` may be empty.
  std::shared_ptr<const Executable> get(const GraphCall& call, const runtime::Donations& offered,
                                        std::span<const uint64_t> stamps,
                                        explanation::Preparation& work);

 private:
  Lowered lower(const GraphCall& call, std::span<const graph::Dim> integers) const;

  graph::Graph graph_;
  Ops ops_;
  std::mutex mutex_;
  PlanCache plans_;
};

}  // namespace torch_ort::backend
