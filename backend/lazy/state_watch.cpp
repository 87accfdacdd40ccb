#include "backend/lazy/state_watch.h"

#include <algorithm>
#include <utility>

namespace torch_ort::backend {

bool StateWatch::updates_state(const CallFacts& call, Results results) const {
  // A batch norm needs no autograd to be training.
  if (!is_training_ && !call.has_statistics) return false;
  const auto is_older_than_checks = [&](const LazyStorage* storage) {
    return storage->buffer() ||
           (storage->slot != LazyStorage::kNoSlot && std::cmp_less(storage->slot, slots_at_check_));
  };
  return std::ranges::any_of(results, is_older_than_checks) && !call.is_differentiating &&
         (call.has_statistics || !call.is_differentiated);
}

// An embedding's `max_norm` writes its weight before autograd has seen any op.
bool StateWatch::updates_state_at_indices(const CallFacts& call, Results results) const {
  return (is_training_ || call.op->name == "aten::embedding_renorm") && !results.empty() &&
         results.front()->buffer() && !call.is_differentiating && !call.is_differentiated;
}

void StateWatch::note_checks(const Trace& trace) {
  // Its own results come last, and are no older than it is.
  const auto results = trace.results_of(trace.op_count() - 1);
  slots_at_check_ = results.empty() ? trace.slots().size() : results.front();
}

}  // namespace torch_ort::backend
