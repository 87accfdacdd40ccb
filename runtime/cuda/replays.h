#pragma once

// A capture holds every size and address that its work had. Those of our own launches can be
// updated before a replay, and those inside a library call cannot. So a capture serves all runs
// in which the library calls see the same, and a plan without any needs just one.

#include <memory>
#include <vector>

#include "runtime/cuda/configuration.h"
#include "runtime/support/lru_cache.h"

namespace torch_ort::runtime::cuda {

// Whether this thread may capture and replay from now on. Returns whether it did so far.
bool allow_replays(bool allowed);

// Runs one piece of a plan, by replay where it can. It is not thread-safe.
class Replays {
 public:
  // The captures for one set of the sizes that they hold. It lasts as long as a binding uses it.
  struct Shelf;

  Replays(const Configuration& configuration, const KernelPlan& plan, const Kernels& kernels,
          const Piece& piece);

  // `shelf` starts as null, and is kept by the caller for its next run at the same sizes.
  void issue(std::shared_ptr<Shelf>& shelf, Pass& pass);

 private:
  struct Captured;

  std::shared_ptr<Shelf> shelf_for(const Pass& pass);
  graph::Ints key_of(const Pass& pass) const;
  int64_t library_bytes(const Pass& pass) const;
  void describe_launches(const Pass& pass);
  bool try_update(Captured& captured);
  std::unique_ptr<Capture> try_capture(const Pass& pass);

  const Configuration& configuration_;
  const KernelPlan& plan_;
  const Kernels& kernels_;
  Piece piece_;
  std::span<const Launch> launches_;
  bool may_capture_;
  bool may_update_;
  int64_t failed_captures_ = 0;
  // What the library calls see.
  std::vector<int64_t> tracked_sizes_;
  std::vector<plan::BufferId> buffers_;
  WordsCache<std::weak_ptr<Shelf>> shelves_;
  graph::Ints description_;  // of this run: for each launch its grid, and then its parameters
};

}  // namespace torch_ort::runtime::cuda
