#include "backend/replay/replay_node.h"

#include <torch/csrc/autograd/function.h>

#include "backend/device/device.h"
#include "backend/device/gradients.h"
#include "backend/replay/make_node.h"

namespace torch_ort::backend {
namespace {

using torch::autograd::edge_list;
using torch::autograd::variable_list;

struct SecondDerivativeWatch final : torch::autograd::FunctionPreHook {
  explicit SecondDerivativeWatch(SharedFlag flag) : flag(std::move(flag)) {}

  variable_list operator()(const variable_list& gradients) override {
    if (c10::GradMode::is_enabled()) *flag = true;
    return gradients;
  }

  SharedFlag flag;
};

class ReplayBackward final : public torch::autograd::Node {
 public:
  ReplayBackward(edge_list edges, std::shared_ptr<const Derivative> derivative, Frame& forward)
      : Node(std::move(edges)),
        derivative_(std::move(derivative)),
        saved_(forward.part(derivative_->saved, derivative_->places)) {}

  std::string name() const override { return "ReplayBackward"; }
  void watch(const at::Tensor& x) {
    if (x.is_inference()) return;
    versions_.emplace_back(x.unsafeGetTensorImpl()->version_counter(), x._version());
  }
  void will_release_variables() override { is_last_pass_ = true; }
  void release_variables() override {
    const std::lock_guard lock(mutex_);
    saved_.reset();
  }

 private:
  Frame take_frame() {
    const std::lock_guard lock(mutex_);
    if (c10::GradMode::is_enabled()) *derivative_->is_differentiated_twice = true;
    TORCH_CHECK(!c10::GradMode::is_enabled(),
                "create_graph=True cannot pass through a call that torch_ort.jit has replayed. "
                "Such calls are no longer replayed, so call the function again");
    if (!saved_) {
      TORCH_CHECK(false, "Trying to backward through the graph a second time, but its saved ",
                  "tensors have been freed. Specify retain_graph=True in the first pass");
    }
    for (const auto& [counter, expected] : versions_) {
      TORCH_CHECK(counter.current_version() == expected,
                  "one of the variables needed for gradient computation has been modified by an "
                  "inplace operation, after a call that torch_ort.jit replayed");
    }
    if (!is_last_pass_) return saved_->part(derivative_->saved, derivative_->places);
    Frame frame = std::move(*saved_);
    saved_.reset();
    return frame;
  }

  variable_list apply(variable_list&& given) override {
    Frame frame = take_frame();
    const bool is_in_doubt = tape_of(device().index()).has_open_checks() || derivative_->has_checks;
    if (is_in_doubt || Verdict::any_has_failed()) watch_backward();
    ResultSet with_gradients;
    for (size_t i = 0; i < given.size(); ++i) {
      with_gradients[i] = given[i].defined();
      if (given[i].defined())
        frame.tensor(derivative_->given[i]).copy_(std::exchange(given[i], {}));
    }
    frame.take_draws(derivative_->generators);
    frame.play(derivative_->script, with_gradients);
    variable_list gradients;
    gradients.reserve(derivative_->gradients.size());
    for (const std::optional<PlacedView>& placed : derivative_->gradients) {
      const bool exists =
          placed && (derivative_->places[placed->place].sources & with_gradients).any();
      gradients.push_back(exists ? frame.tensor(*placed) : at::Tensor());
    }
    return gradients;
  }

  std::shared_ptr<const Derivative> derivative_;
  std::optional<Frame> saved_;
  std::vector<std::pair<c10::VariableVersion, uint32_t>> versions_;
  std::atomic<bool> is_last_pass_ = false;
};

}  // namespace

void watch_for_second_derivative(const at::Tensor& tensor, SharedFlag flag) {
  tensor.grad_fn()->add_pre_hook(std::make_unique<SecondDerivativeWatch>(std::move(flag)));
}

void attach_node(const std::shared_ptr<const Derivative>& derivative, Frame& frame,
                 std::span<const at::Tensor* const> sources) {
  edge_list edges;
  edges.reserve(derivative->inputs.size());
  for (const size_t input : derivative->inputs) {
    edges.push_back(torch::autograd::impl::gradient_edge(*sources[input]));
  }
  const auto node = make_node<ReplayBackward>(std::move(edges), derivative, frame);
  for (const size_t source : derivative->watched) node->watch(*sources[source]);
  for (const size_t output : derivative->outputs) {
    const at::Tensor& result = *sources[output];
    torch::autograd::impl::set_gradient_edge(result, {node, node->add_input_metadata(result)});
  }
}

}  // namespace torch_ort::backend
