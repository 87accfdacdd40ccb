#include "backend/replay/frame.h"

#include <ATen/record_function.h>

#include "backend/device/allocator.h"
#include "backend/device/device.h"
#include "backend/device/generator.h"
#include "backend/engine/profile.h"
#include "backend/lazy/capture.h"

namespace torch_ort::backend {
namespace {

// A model's weights push a script out of every cache between two replays.
constexpr size_t kStepsAhead = 4;

template <class T>
void prefetch(const std::vector<T>& items) {
  constexpr size_t kCacheLine = 64;
  const auto bytes = std::as_bytes(std::span(items));
  for (size_t i = 0; i < bytes.size(); i += kCacheLine) __builtin_prefetch(&bytes[i]);
}

void prefetch(const Script::Step& step) {
  prefetch(step.op.words);
  prefetch(step.op.integers);
  prefetch(step.op.mentions);
  prefetch(step.last_uses);
}

}  // namespace

bool Frame::bind(uint32_t place, const c10::Storage& storage, int64_t shift) {
  if (places_[place].is_written) stop_sharing_clones(storage);
  LazyStorage* lazy = &lazy_storage(storage);
  PlaceBinding& binding = bindings_[place];
  if (binding.storage != nullptr) return binding.storage == lazy && binding.shift == shift;
  binding = {lazy, shift};
  owners_[place].storage = storage;
  return true;
}

void Frame::take_draws(std::span<const at::Generator> generators) {
  for (const at::Generator& generator : generators) {
    draws_.push_back(next_draw(generator, generator.device().index()));
  }
}

void Frame::give_draws_back(std::span<const at::Generator> generators) const {
  for (size_t i = draws_.size(); i-- > 0;) give_back(generators[i], draws_[i]);
}

void Frame::make(uint32_t place) {
  const Place& wanted = places_[place];
  if (wanted.constant) {
    bind(place, wanted.constant);
    return;
  }
  const c10::DataPtr& data = owners_[place].data = new_data_ptr(wanted.device, wanted.bytes);
  bindings_[place] = {static_cast<LazyStorage*>(data.get_context())};
}

const c10::Storage& Frame::storage(uint32_t place) {
  if (bindings_[place].storage == nullptr) make(place);
  Owner& owner = owners_[place];
  if (!owner.storage) owner.storage = storage_of(std::move(owner.data), places_[place].bytes);
  return owner.storage;
}

bool Frame::play(const Script& script, const ResultSet& with_gradients) {
  RECORD_FUNCTION("torch_ort::replay", c10::ArrayRef<const c10::IValue>());
  const profile::Timer timer(profile::Phase::Recording);
  const bool wants_line = guard.isActive() && profile::is_torch_profiler_on();
  const std::span steps(script.steps);
  size_t done = 0;
  for (const auto& [steps_before, placed, answer] : script.reads) {
    play(steps.subspan(done, steps_before - done), with_gradients, wants_line);
    done = steps_before;
    const at::Tensor x = tensor(placed);
    const NativeWork work(x.device());
    if (bytes_of_values(materialize(x)) != answer) return false;
  }
  play(steps.subspan(done), with_gradients, wants_line);
  return true;
}

void Frame::play(std::span<const Script::Step> steps, const ResultSet& with_gradients,
                 bool wants_line) {
  for (const Script::Step& step : steps) {
    prefetch(steps[std::min<size_t>(&step - steps.data() + kStepsAhead, steps.size() - 1)]);
    if (step.sources.none() || (step.sources & with_gradients).any()) {
      for (const StoredOp::Mention& mention : step.op.mentions) {
        if (bindings_[mention.place].storage == nullptr) make(mention.place);
      }
      const Draw draw = step.op.op->is_random ? draws_[step.draw] : Draw{};
      step.tape->replay(step, bindings_, draw, wants_line);
    }
    for (const uint32_t place : step.last_uses) owners_[place] = {};
  }
}

void Frame::make_again(const PlacedRecipe& recipe) {
  std::vector<Recipe::Step> steps = recipe.steps;
  for (size_t i = 0; i < recipe.operands.size(); ++i) {
    steps.front().arguments[i] = tensor(recipe.operands[i]);
  }
  bind(recipe.place, Recipe::make_again(std::move(steps), places_[recipe.place].device));
}

Frame Frame::part(std::span<const uint32_t> kept, std::span<const Place> places) {
  Frame part(places);
  part.draws_ = draws_;
  for (const uint32_t place : kept) {
    part.owners_[place].storage = storage(place);
    part.bindings_[place] = bindings_[place];
  }
  return part;
}

void find_last_uses(Script& script, std::vector<bool> kept) {
  for (const Script::Read& read : script.reads) kept[read.tensor.place] = true;
  for (size_t i = script.steps.size(); i-- > 0;) {
    Script::Step& step = script.steps[i];
    for (const StoredOp::Mention& mention : step.op.mentions) {
      if (!kept[mention.place]) step.last_uses.push_back(mention.place);
      kept[mention.place] = true;
    }
  }
}

}  // namespace torch_ort::backend
