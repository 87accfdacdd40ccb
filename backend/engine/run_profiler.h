#pragma once

#include <ATen/record_function.h>

#include <optional>
#include <span>
#include <vector>

#include "backend/engine/profile.h"
#include "runtime/step_observer.h"

namespace torch_ort::backend {

// Reports the steps of one run to the profile (profile.h) and to torch.profiler, whichever is on.
//
// A fused body is charged to the costliest of its ops. A step with several bodies is divided among
// them by the bytes that they move.
class RunProfiler final : public runtime::StepObserver {
 public:
  RunProfiler(const Engine& engine, const graph::Graph& graph,
              std::span<const aten_ops::Operator* const> ops, const RunSites& sites);

  void begin_step(std::vector<runtime::StepWork> work) override;
  void end_step(int64_t copied_bytes) override;
  // Call this after the run. If the executor reported no steps, the whole graph becomes one row.
  void finish();

 private:
  struct Body {
    profile::Key key;
    profile::Amounts amounts;
    int64_t bytes;
  };

  profile::Key key_of(graph::OpIndex op) const;
  Body describe(const runtime::StepWork& work) const;
  void show_in_torch_profiler();

  const Engine& engine_;
  std::span<const aten_ops::Operator* const> ops_;
  const RunSites& sites_;
  const bool is_timed_ = profile::is_on();
  std::vector<bool> is_product_;  // by op
  std::vector<Body> bodies_;      // of the latest step
  std::optional<profile::Timer> run_timer_;
  std::optional<at::RecordFunction> range_;
  std::optional<profile::Timer> step_timer_;
};

}  // namespace torch_ort::backend
