#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <memory>
#include <optional>

#include "backend/compile/graph_plans.h"

namespace torch_ort::backend {

// A graph's checks as a small graph of their own, which runs first. A caller that must know of a
// failure at once waits only for that one, and so the GPU has work while Python goes on.
class EarlyChecks {
 public:
  // Whether the checks will pass, once the GPU has come that far.
  class Answer {
   public:
    explicit Answer(const at::Tensor& failed);
    bool passed() const;

   private:
    at::Tensor failed_;  // on the host
    std::optional<c10::Event> copied_;
  };

  // Null if the engine is synchronous, or unless all checks are of values that are quick to get.
  static std::unique_ptr<EarlyChecks> of(Engine& engine, const graph::Graph& graph);

  EarlyChecks(Engine& engine, graph::Graph checks) : plans_(engine, std::move(checks), {}) {}
  Answer start(const GraphCall& call, std::span<void* const> inputs,
               std::span<const int64_t> scalars);

 private:
  GraphPlans plans_;
};

}  // namespace torch_ort::backend
