#pragma once

#include <memory>
#include <vector>

#include "backend/engine/flags.h"
#include "backend/engine/plan_cache.h"
#include "backend/lazy/trace.h"

namespace torch_ort::backend {

// Buffers that have been replaced. Freeing one may call into Python, so no lock may be held then.
using Retired = std::vector<c10::Storage>;

// What a run did to the slots of its trace before it raised.
struct Damage {
  std::vector<size_t> finished;      // they hold what the whole trace would have left in them
  std::vector<size_t> ruined;        // they are half written, or freed
  std::shared_ptr<Verdict> verdict;  // of those that are finished
};

// Plans closed traces, and runs them on the buffers of their storages.
class TraceRunner {
 public:
  explicit TraceRunner(Engine& engine) : engine_(engine), plans_(engine), check_plans_(engine) {}

  std::shared_ptr<const Executable> plan(const Trace& trace, explanation::Preparation& work);
  // Returns null if no result is in doubt. With `frees_inputs`, those that no tensor refers to
  // may be freed on the way.
  std::shared_ptr<Verdict> run(const Executable& executable, const Trace& trace, bool frees_inputs,
                               Retired& retired, Damage& damage,
                               std::span<const OpSite> sites = {});
  // Runs only the checks of the first `ops` ops (early_checks.h). If they are costly, the flags are
  // set unseen.
  Flags check_early(const Trace& trace, size_t ops);

  c10::Storage allocate(size_t bytes) const { return engine_.allocate(bytes); }
  const c10::Storage& buffer_of(LazyStorage& storage) const;

 private:
  Engine& engine_;
  PlanCache plans_;
  PlanCache check_plans_;
};

// Whether nothing but the tape can see the buffer, and its memory is an allocator's.
bool is_spent(const LazyStorage& storage);
// Frees such a buffer's memory at once, which needs no Python.
void free_spent(LazyStorage& storage, Retired& retired);

}  // namespace torch_ort::backend
