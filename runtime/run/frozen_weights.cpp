#include "runtime/run/frozen_weights.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <set>
#include <unordered_map>

namespace torch_ort::runtime::run {
namespace {

// Nothing tells when a model is being trained again, or when cpu or cuda tensors have been deleted.
constexpr int64_t kLongestIdleRuns = 128;

// The copies of all executors, by the stamps of their inputs. The lock also guards their memory.
struct Dependents {
  std::mutex mutex;
  std::unordered_multimap<uint64_t, FrozenWeights::Copy*> copies;
  std::atomic<bool> is_used = false;
};

Dependents& dependents() {
  static auto* const instance = new Dependents();  // tensors may outlive any static object
  return *instance;
}

}  // namespace

struct FrozenWeights::Copy {
  Copy(Key key, c10::Storage memory) : key(std::move(key)), memory_(std::move(memory)) {
    const std::lock_guard lock(dependents().mutex);
    dependents().is_used = true;
    for_each_stamp([&](uint64_t stamp) { dependents().copies.emplace(stamp, this); });
  }

  Copy(const Copy&) = delete;
  Copy& operator=(const Copy&) = delete;

  ~Copy() {
    const std::lock_guard lock(dependents().mutex);
    for_each_stamp([&](uint64_t stamp) {
      auto& copies = dependents().copies;
      auto [entry, end] = copies.equal_range(stamp);
      while (entry != end) entry = entry->second == this ? copies.erase(entry) : std::next(entry);
    });
  }

  // Null once it is forgotten.
  c10::Storage memory() const {
    const std::lock_guard lock(dependents().mutex);
    return memory_;
  }

  Key key;
  int64_t last_run = 0;

 private:
  friend FrozenWeights;

  template <class Action>
  void for_each_stamp(const Action& action) const {
    for (size_t i = 0; i + 1 < key.first.size(); i += 2) action(key.first[i]);
  }

  c10::Storage memory_;
};

void FrozenWeights::forget(uint64_t stamp) {
  if (!dependents().is_used) return;
  // A forked process may find the lock taken for good. A copy that is missed goes when it is idle.
  const std::unique_lock lock(dependents().mutex, std::try_to_lock);
  if (!lock) return;
  auto [entry, end] = dependents().copies.equal_range(stamp);
  for (; entry != end; ++entry) entry->second->memory_ = {};
}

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
      copies_.emplace(key, std::make_shared<Copy>(key, recipe.prepare(inputs)));
    }
    recipe.latest = copy = copies_.at(key);
  }
  copy->last_run = runs_;
  return copy->memory();
}

int64_t FrozenWeights::room_for(std::span<const uint64_t> stamps) const {
  const std::set<int64_t> own(stamps.begin(), stamps.end());
  int64_t room = kMostFrozenBytes;
  for (const auto& [key, copy] : copies_) {
    const bool is_own = !key.first.empty() && own.contains(key.first.front());
    const c10::Storage memory = copy->memory();
    if (!is_own && memory) room -= static_cast<int64_t>(memory.nbytes());
  }
  return room;
}

void FrozenWeights::count_run(std::span<const uint64_t> stamps) {
  if (has_idle_copies_) {
    const std::set<int64_t> read(stamps.begin(), stamps.end());
    for (const auto& [key, copy] : copies_) {
      const int64_t source = key.first.empty() ? 0 : key.first.front();
      if (source != 0 && read.contains(source)) copy->last_run = runs_;
    }
  }
  if (++runs_ % (kLongestIdleRuns / 8) != 0) return;
  const auto idle_for = [&](int64_t runs) {
    return [this, runs](const auto& entry) { return runs_ - entry.second->last_run > runs; };
  };
  std::erase_if(copies_, idle_for(kLongestIdleRuns));
  has_idle_copies_ = std::ranges::any_of(copies_, idle_for(kLongestIdleRuns * 3 / 4));
}

}  // namespace torch_ort::runtime::run
