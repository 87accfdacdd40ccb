#pragma once

#include <string>
#include <vector>

#include "backend/replay/recording.h"

namespace torch_ort::backend {

// Makes a recording of one ordinary call. It captures this thread's ops from its construction until
// stop(). Each later method raises, with the reason, if the call cannot be replayed.
class Recorder : public torch::CustomClassHolder {
 public:
  // `known` are other tensors that the function may use, such as its modules' weights. The user's
  // line is noted for the op at `watched_step`, if that is not negative.
  Recorder(const std::vector<at::Tensor>& arguments, const std::vector<at::Tensor>& known,
           int64_t watched_step);

  void stop();
  // The recording can be compared with another, but not yet replayed.
  c10::intrusive_ptr<Recording> finish(const std::vector<at::Tensor>& results);
  // Makes it ready for replays. `earlier` is the one that it agrees with.
  void complete(const c10::intrusive_ptr<Recording>& earlier);
  // Lets the recording learn whether this call is differentiated twice. It comes after complete().
  void watch_results();

  // For each of these tensors, whether the call used its storage.
  c10::List<bool> uses(const std::vector<at::Tensor>& tensors) const;
  // Whether something other than a result or autograd keeps a tensor that the call made.
  bool has_survivors() const;
  std::string watched_line() const { return capture_.watched_line; }

 private:
  // A tensor as it was before the call.
  struct Before {
    explicit Before(const at::Tensor& x);

    at::Tensor tensor;
    Anchor anchor;
    const void* address;
    int64_t version;
    const c10::TensorImpl* gradient;
  };

  Anchor& add_anchor(const at::Tensor& tensor, uint32_t place, int64_t version);
  void add_outside_anchors();
  void check_gradient_unused(const Before& before) const;
  void check_unchanged(const Before& before) const;
  size_t source_for(const at::Tensor& tensor, bool is_differentiable);
  Recording::Result describe(const at::Tensor& result, at::TensorList all);
  void find_saved(Derivative& derivative, size_t forward_places) const;
  std::shared_ptr<const Derivative> differentiate(std::vector<size_t> outputs);
  void allow_moves(const Recording& earlier);

  std::vector<Before> arguments_;
  std::vector<Before> known_;
  bool had_autocast_cache_;
  CallNodes nodes_;
  Capture capture_;
  c10::intrusive_ptr<Recording> recording_ = c10::make_intrusive<Recording>();
  std::vector<at::Tensor> anchors_;  // the tensors of the recording's anchors
  std::vector<at::Tensor> made_;     // and of those that a replay makes
  bool has_passing_tensor_ = false;  // from outside, which a replay could not find again
};

}  // namespace torch_ort::backend
