#pragma once

#include <span>
#include <vector>

#include "backend/lazy/script.h"

namespace torch_ort::backend {

// The storages and the random draws of one replay. A place that is not bound gets a new storage
// when it is first used.
class Frame {
 public:
  explicit Frame(std::span<const Place> places)
      : places_(places), bindings_(places.size()), owners_(places.size()) {}

  // Returns false if the place already has another storage or shift.
  bool bind(uint32_t place, const c10::Storage& storage, int64_t shift = 0);
  // The caller keeps the storage alive.
  void lend(uint32_t place, LazyStorage& storage) { bindings_[place] = {&storage}; }
  void take_draws(std::span<const at::Generator> generators);
  void give_draws_back(std::span<const at::Generator> generators) const;

  // Appends the script's ops to their tapes. Returns false at a read that gets another answer. In a
  // backward pass, `with_gradients` are the results that have one.
  bool play(const Script& script, const ResultSet& with_gradients = {});
  void make_again(const PlacedRecipe& recipe);

  int64_t shift_of(uint32_t place) const { return bindings_[place].shift; }
  at::Tensor tensor(const PlacedView& x) { return x.view.on(storage(x.place), shift_of(x.place)); }
  // A frame with the same draws, and the storages of just the `kept` places. `places` equal this
  // frame's, and outlive the new one.
  Frame part(std::span<const uint32_t> kept, std::span<const Place> places);

 private:
  // One of the two keeps the storage referenced. Most places never need a c10::Storage.
  struct Owner {
    c10::Storage storage;
    c10::DataPtr data;
  };

  void make(uint32_t place);
  const c10::Storage& storage(uint32_t place);
  void play(std::span<const Script::Step> steps, const ResultSet& with_gradients, bool wants_line);

  std::span<const Place> places_;
  std::vector<PlaceBinding> bindings_;
  std::vector<Owner> owners_;
  std::vector<Draw> draws_;
};

// Lets a frame drop each place after its last step, unless it is read or `kept`.
void find_last_uses(Script& script, std::vector<bool> kept);

}  // namespace torch_ort::backend
