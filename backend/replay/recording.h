#pragma once

// A recording is one call of a function on the device, which can be made again without its Python.
// A replay runs nothing by itself: it appends the call's ops to the tape, with other storages. So
// it is as lazy as the call was, shares its plans, and fails in the same ways.

#include <torch/custom_class.h>

#include <atomic>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "backend/replay/derivative.h"
#include "backend/replay/frame.h"
#include "backend/replay/modes.h"

namespace torch_ort::backend {

// An argument, or a tensor such as a weight that the function finds by itself. A replay takes a
// place's storage from it, so it sees `.data =` and `to()`.
struct Anchor {
  static constexpr size_t kNoArgument = SIZE_MAX;

  Anchor(const at::Tensor& tensor, uint32_t place);

  // Whether `tensor` is as the recorded one was, apart from its storage and offset.
  bool fits(const at::Tensor& tensor) const;
  // Gives the anchor's place the storage of `tensor`. Returns false if that cannot stand in.
  bool bind(const at::Tensor& tensor, const Place& place, Frame& frame) const;

  std::optional<WeakTensor> outside;  // the tensor, unless the anchor is an argument
  // The same, if Python guards the way to it. Any other may be replaced unseen, so the recording
  // ends with its life.
  at::Tensor held;
  size_t argument = kNoArgument;  // an outside tensor may also have been passed as one
  PlacedView placed;
  int64_t span;  // in bytes, from its first element to the end of its last
  c10::DispatchKeySet keys;
  bool requires_grad;
  bool is_written = false;  // so its version goes up
  bool is_bounded = true;   // all that the ops use of its storage lies within the place's anchors
  bool can_move = false;    // two calls have agreed with the tensor at different offsets
};

// Its *sources* are its anchors' tensors, and then the tensors that a replay makes.
class Recording : public torch::CustomClassHolder {
 public:
  struct Made {
    PlacedView placed;
    bool is_differentiable;
    std::optional<size_t> shares_version;  // with this source, which has the same storage
  };

  struct Result {
    size_t source;
    std::optional<PlacedView> view;  // if it is a view of the source
  };

  // Nothing if the recording does not fit these arguments, the weights or the modes, or if a read
  // gets another answer. Then nothing has changed.
  std::optional<std::vector<at::Tensor>> replay(const std::vector<at::Tensor>& arguments);

  // -1 if the two calls did the same. Otherwise the first step at which they differ, or the number
  // of steps.
  int64_t difference(const c10::intrusive_ptr<Recording>& other) const;
  // For each place, the bytes from this call's argument to the other's.
  std::vector<int64_t> shifts_to(const Recording& other) const;
  // A hash of what the call's reads gave.
  int64_t answers() const;
  int64_t bytes() const;

  Modes modes = current_modes();
  Script script;
  std::vector<Place> places;
  std::vector<PlacedRecipe> recipes;
  std::vector<at::Generator> generators;  // of each draw
  std::vector<Anchor> anchors;            // the arguments' come first
  std::vector<Made> made;
  std::vector<Result> results;
  // One for each group of differentiable results that share a node of autograd's graph.
  std::vector<std::shared_ptr<const Derivative>> derivatives;
  // Whether a backward pass through the call was asked for a graph, which a replay cannot give.
  SharedFlag is_differentiated_twice = std::make_shared<std::atomic<bool>>();

 private:
  bool bind(const std::vector<at::Tensor>& arguments, Frame& frame,
            std::vector<const at::Tensor*>& sources, std::deque<at::Tensor>& locked) const;
  bool has_same_storage(uint32_t place, const Recording& other) const;
};

}  // namespace torch_ort::backend
