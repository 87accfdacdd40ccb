#include "backend/lazy/state_watch.h"

#include <algorithm>
#include <utility>

#include "backend/lazy/autograd_state.h"

namespace torch_ort::backend {

bool StateWatch::updates_state(const OpCall& call) const {
  // A batch norm has its statistics among its results, and needs no autograd to be training.
  const bool has_statistics = call.results.size() > 1 && call.op.rule != nullptr;
  if (!is_training_ && !has_statistics) return false;
  const auto is_older_than_checks = [&](const at::Tensor& result) {
    const LazyStorage& storage = lazy_storage(result);
    return storage.buffer() ||
           (storage.slot != LazyStorage::kNoSlot && std::cmp_less(storage.slot, slots_at_check_));
  };
  return std::ranges::any_of(call.results, is_older_than_checks) && !is_differentiating() &&
         (has_statistics || !is_differentiated(call));
}

// An embedding's `max_norm` writes its weight before autograd has seen any op.
bool StateWatch::updates_state_at_indices(const OpCall& call) const {
  return (is_training_ || call.op.name == "aten::embedding_renorm") &&
         lazy_storage(call.results.front()).buffer() && !is_differentiating() &&
         !is_differentiated(call);
}

void StateWatch::note_call(const OpCall& call) {
  if (!is_training_) is_training_ = is_differentiated(call);
}

void StateWatch::note_checks(const Trace& trace) {
  // Its own results come last, and are no older than it is.
  const auto results = trace.results_of(trace.op_count() - 1);
  slots_at_check_ = results.empty() ? trace.slots().size() : results.front();
}

}  // namespace torch_ort::backend
