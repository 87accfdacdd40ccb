#include "runtime/run/frozen_weights.h"

#include <algorithm>
#include <set>

namespace torch_ort::runtime::run {
namespace {

// Nothing tells when a model has been deleted, or is being trained again.
constexpr int64_t kLongestIdleRuns = 128;

}  // namespace

struct FrozenWeights::Copy {
  Key key;
  c10::Storage memory;
  int64_t last_run = 0;
};

c10::Storage FrozenWeights::get(Recipe& recipe, const Bindings& bindings) {
  graph::Ints sources;
  std::vector<void*> inputs;
  bool is_known = true;
  for (const size_t input : recipe.inputs) {
    const uint64_t stamp = bindings.stamps.empty() ? 0 : bindings.stamps[input];
    is_known = is_known && stamp != 0;
    inputs.push_back(bindings.inputs[input]);
    sources.insert(sources.end(),
                   {static_cast<int64_t>(stamp), reinterpret_cast<int64_t>(inputs.back())});
  }
  std::shared_ptr<Copy> copy = recipe.latest.lock();
  if (!copy || !is_known || copy->key.first != sources) {
    if (copy && copy->last_run != runs_) copies_.erase(std::exchange(copy, nullptr)->key);
    Key key{std::move(sources), recipe.text};
    if (!is_known) key.first.push_back(runs_);
    if (!copies_.contains(key)) {
      copies_.emplace(key, std::make_shared<Copy>(Copy{key, recipe.prepare(inputs)}));
    }
    recipe.latest = copy = copies_.at(key);
  }
  copy->last_run = runs_;
  return copy->memory;
}

int64_t FrozenWeights::room_for(std::span<const uint64_t> stamps) const {
  const std::set<int64_t> own(stamps.begin(), stamps.end());
  int64_t room = kMostFrozenBytes;
  for (const auto& [key, copy] : copies_) {
    const bool is_own = !key.first.empty() && own.contains(key.first.front());
    if (!is_own) room -= static_cast<int64_t>(copy->memory.nbytes());
  }
  return room;
}

void FrozenWeights::count_run() {
  if (++runs_ % (kLongestIdleRuns / 4) != 0) return;
  std::erase_if(copies_, [&](const auto& entry) {
    return runs_ - entry.second->last_run > kLongestIdleRuns;
  });
}

}  // namespace torch_ort::runtime::run
