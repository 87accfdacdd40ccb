#pragma once

// The backward pass of a recording is a script too. It is captured once, from the graph of an
// ordinary call, without running its ops. It has a gradient for every result, and a replay skips
// the ops that serve only those which got none.

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "backend/lazy/capture.h"

namespace torch_ort::backend {

using SharedFlag = std::shared_ptr<std::atomic<bool>>;

struct Derivative {
  Script script;
  std::vector<Place> places;      // of both passes
  std::vector<size_t> outputs;    // the sources (recording.h) that are differentiable results
  std::vector<PlacedView> given;  // the gradients of those
  std::vector<size_t> inputs;     // the anchors that get gradients
  std::vector<std::optional<PlacedView>> gradients;  // of those
  std::vector<uint32_t> saved;                       // the places that the forward pass hands over
  std::vector<size_t> watched;  // the sources on those, which must not be written in between
  std::vector<at::Generator> generators;  // of the draws that follow those of the forward pass
  bool has_checks = false;
  SharedFlag is_differentiated_twice;
};

// Tells the nodes that a call adds to autograd's graph from older ones. Make it before the call.
class CallNodes {
 public:
  CallNodes();

  bool include_grad_fn_of(const at::Tensor& tensor) const;
  // The positions of the results, in groups that share none of the call's nodes.
  std::vector<std::vector<size_t>> group(at::TensorList results) const;
  // Captures the backward pass from `results` to `anchors`, and leaves the graph as it was. It
  // raises if a replay could not do the same.
  Derivative capture_backward(Capture& capture, at::TensorList results,
                              at::TensorList anchors) const;

  uint64_t first_sequence_number;
  uint64_t thread;
};

// Whether `view` comes from `base` by PyTorch's own view ops.
bool is_plain_view_of(const at::Tensor& view, const at::Tensor& base);

}  // namespace torch_ort::backend
