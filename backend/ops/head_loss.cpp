// The cross entropy of logits that are still a recipe (backend/lazy/recipe.h). It is computed from
// the recipe's operands by blocks of rows, and their gradients with it, so the logits never exist.

#include "backend/ops/head_loss.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/cross_entropy_loss_native.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <algorithm>
#include <bit>
#include <set>

#include "backend/device/device.h"
#include "backend/lazy/capture.h"
#include "backend/lazy/recipe.h"
#include "backend/on_claim.h"
#include "backend/ops/dispatch.h"

namespace torch_ort::backend {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::Node;
using torch::autograd::variable_list;
using Steps = std::vector<Recipe::Step>;
using Kind = Recipe::Step::Kind;

// Once the logits' own gradient has been wanted, the next losses are left to PyTorch. Otherwise
// each step would pay for both ways.
constexpr int64_t kPausedLosses = 1000;
std::atomic<int64_t> losses_to_leave = 0;

bool is_product(const Node& node) {
  return node.name() == "MmBackward0" || node.name() == "AddmmBackward0";
}

// The nodes from the logits' back to the product's. It is empty unless all of them are the
// derivatives of views that repeat no element, or of a recipe's steps.
std::vector<Node*> nodes_to_product(Node* node) {
  static const std::set<std::string> kKnown{
      "ViewBackward0",  "UnsafeViewBackward0", "ReshapeAliasBackward0", "SliceBackward0",
      "AliasBackward0", "CloneBackward0",      "ToCopyBackward0",       "TanhBackward0",
      "MulBackward0",   "MulBackward1",        "DivBackward0",          "DivBackward1"};
  std::vector<Node*> nodes;
  for (; node != nullptr; node = node->next_edge(0).function.get()) {
    nodes.push_back(node);
    if (is_product(*node)) return nodes;
    if (!kKnown.contains(node->name())) break;
  }
  return {};
}

// They are not if a step was taken outside autograd, as through `.data`.
bool are_derivatives_of(const std::vector<Node*>& nodes, const Steps& steps) {
  std::set<uint64_t> of_nodes;
  std::set<uint64_t> of_steps;
  for (const Node* node : nodes) {
    const std::string name = node->name();
    if (is_product(*node) || name.starts_with("Mul") || name.starts_with("Div") ||
        name.starts_with("Tanh")) {
      of_nodes.insert(node->sequence_nr());
    }
  }
  for (const Recipe::Step& step : steps) {
    if (step.kind != Kind::Copy) of_steps.insert(step.sequence_number);
  }
  return of_nodes == of_steps;
}

// Whether anything but the node itself would see its gradient.
bool is_observed(Node* node) {
  const auto* wanted = torch::autograd::get_current_graph_task_exec_info();
  return !node->tensor_pre_hooks().empty() || !node->retains_grad_hooks().empty() ||
         !node->pre_hooks().empty() || !node->post_hooks().empty() ||
         (wanted != nullptr && wanted->contains(node) && wanted->at(node).captures_);
}

// As in aten_ops/rules/head.h.
struct Transform {
  double scale = 1;
  double cap = 0;
};

std::optional<Transform> transform_of(const Steps& steps) {
  Transform transform;
  for (const Recipe::Step& step : steps) {
    if (step.result.dtype != at::kFloat && step.result.dtype != steps[0].result.dtype)
      return std::nullopt;
    if (step.kind == Kind::Tanh && std::exchange(transform.cap, 1) != 0) return std::nullopt;
    if (step.kind != Kind::Multiply && step.kind != Kind::Divide) continue;
    const c10::IValue& other = step.arguments[1];
    const double number =
        other.isTensor() ? other.toTensor().item<double>() : other.toScalar().toDouble();
    if (!std::isnormal(number)) return std::nullopt;
    (transform.cap == 0 ? transform.scale : transform.cap) *=
        step.kind == Kind::Multiply ? number : 1 / number;
  }
  return transform;
}

// The targets of a step's rows, given those of a view of them. The other rows are ignored.
Tensor targets_of_step(const Tensor& targets, const View& view, const Recipe::Step& step,
                       int64_t ignore_index) {
  const int64_t classes = view.sizes.back();
  const at::IntArrayRef sizes = at::IntArrayRef(view.sizes).slice(0, view.sizes.size() - 1);
  std::vector<int64_t> strides(view.strides.begin(), view.strides.end() - 1);
  for (int64_t& stride : strides) stride /= classes;
  Tensor all = targets.new_full(c10::multiply_integers(step.result.sizes) / classes, ignore_index);
  all.as_strided(sizes, strides, view.offset / classes).copy_(targets.reshape(sizes));
  return all;
}

struct Request : torch::CustomClassHolder {
  Steps steps;
  Transform transform;
  View view;
  int64_t reduction;
  int64_t ignore_index;
  double smoothing;
  at::ScalarType dtype;

  Request(Steps steps, Transform transform, const Tensor& logits, int64_t reduction,
          int64_t ignore_index, double smoothing)
      : steps(std::move(steps)),
        transform(transform),
        view(logits),
        reduction(reduction),
        ignore_index(ignore_index),
        smoothing(smoothing),
        dtype(at::autocast::is_autocast_enabled(kOrt) ? at::kFloat : logits.scalar_type()) {}
};

// Its inputs are the logits and the product's operands. The gradient goes to the operands, unless
// someone would notice that it has not passed through the logits.
struct HeadLoss : torch::autograd::Function<HeadLoss> {
  // It saves the target, the three gradients, and then the recipe's operands.
  static constexpr int kFirstOperand = 4;

  static Tensor forward(AutogradContext* context, const Tensor& /*logits*/, const Tensor& hidden,
                        const Tensor& columns, const std::optional<Tensor>& bias,
                        const Tensor& target, const c10::intrusive_ptr<Request>& request) {
    static const c10::OperatorHandle op = handle_of("torch_ort::head_loss");
    Steps& steps = request->steps;
    const int64_t ignored = request->ignore_index;
    Tensor targets = target;
    for (size_t step = steps.size(); step-- > 0;) {
      const View& view = step + 1 == steps.size() ? request->view : steps[step + 1].read.value();
      targets = targets_of_step(targets, view, steps[step], ignored);
    }
    const Tensor live_rows = targets.ne(ignored).sum();
    // A recording must serve any number of ignored rows.
    const bool counts_rows = Capture::of_this_thread() == nullptr;
    const auto [blocks, block_rows] =
        choose_head_blocks(counts_rows ? live_rows.item<int64_t>() : targets.numel(),
                           hidden.size(1), hidden.element_size());
    torch::jit::Stack results{hidden,
                              columns.t(),
                              bias,
                              targets,
                              ignored,
                              request->smoothing,
                              request->transform.scale,
                              request->transform.cap,
                              blocks,
                              block_rows};
    op.callBoxed(results);
    variable_list saved{target, {}, {}, {}};
    const std::array operands{hidden, columns, bias.value_or(Tensor())};
    for (size_t i = 0; i < operands.size(); ++i) {
      if (operands.at(i).defined() && operands.at(i).requires_grad())
        saved[i + 1] = results[i + 1].toTensor();
    }
    // Autograd frees only what is saved in this way, and the loss may be kept for long.
    for (c10::IValue& argument : steps[0].arguments) {
      if (argument.isTensor()) saved.push_back(std::exchange(argument, {}).toTensor());
    }
    context->save_for_backward(std::move(saved));
    const Tensor divisor =
        request->reduction == at::Reduction::Mean ? live_rows : live_rows.new_ones({});
    context->saved_data = {{"request", c10::IValue::make_capsule(request)}, {"divisor", divisor}};
    const Tensor loss = results[0].toTensor().div(divisor).to(request->dtype);
    results.clear();
    // The read has left a GPU idle.
    if (counts_rows) tape_of(target).flush("a loss was computed by blocks");
    return loss;
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    const variable_list saved = context->get_saved_variables();
    const auto request =
        c10::static_intrusive_pointer_cast<Request>(context->saved_data["request"].toCapsule());
    const torch::autograd::Edge edge = torch::autograd::get_current_node()->next_edge(0);
    variable_list results(6);
    if (at::GradMode::is_enabled() ||
        std::ranges::any_of(nodes_to_product(edge.function.get()), is_observed)) {
      losses_to_leave = kPausedLosses;
      results[0] = gradient_of_logits(*request, edge, saved, gradients[0]);
      return results;
    }
    const Tensor divisor = context->saved_data["divisor"].toTensor().clamp_min(1);
    const Tensor factor = gradients[0].to(at::kFloat).div(divisor);
    for (size_t i = 1; i < kFirstOperand; ++i) {
      if (saved[i].defined()) results[i] = saved[i].mul(factor);
    }
    if (results[2].defined()) results[2] = results[2].t();
    return results;
  }

  static Tensor gradient_of_logits(const Request& request, const torch::autograd::Edge& edge,
                                   const variable_list& saved, const Tensor& gradient) {
    const Tensor& target = saved[0];
    Steps steps = request.steps;
    std::copy(saved.begin() + kFirstOperand, saved.end(), steps[0].arguments.begin());
    const bool creates_graph = at::GradMode::is_enabled();
    const at::AutoGradMode differentiating(true);
    const Tensor logits =
        request.view.on(Recipe::make_again(std::move(steps), target.device().index()));
    if (creates_graph) {
      torch::autograd::impl::set_gradient_edge(logits, edge);
    } else {
      logits.requires_grad_();
    }
    // A view, so that the hooks of the logits' own node are not called for this.
    const Tensor seen = logits.alias();
    const Tensor loss = at::native::cross_entropy_loss_symint(
        seen.to(request.dtype), target, std::nullopt, request.reduction, request.ignore_index,
        request.smoothing);
    return torch::autograd::grad({loss}, {seen}, {gradient}, std::nullopt, creates_graph)[0];
  }
};

// One of the recipe's copies, in the place that its original has in autograd's graph.
Tensor standing_for(const c10::IValue& copy, const torch::autograd::Edge& edge) {
  Tensor alias = runtime::tensor_on(copy.toTensor().storage(), copy.toTensor());
  if (edge.is_valid()) torch::autograd::impl::set_gradient_edge(alias, edge);
  return alias;
}

std::optional<Tensor> try_by_blocks(const Tensor& logits, const Tensor& target, int64_t reduction,
                                    int64_t ignore_index, double smoothing) {
  if (logits.dim() != 2 || target.sizes() != logits.sizes().slice(0, 1) ||
      target.scalar_type() != at::kLong || target.device() != logits.device() ||
      reduction == at::Reduction::None || !(smoothing >= 0 && smoothing <= 1) ||
      !at::GradMode::is_enabled() || logits._fw_grad(0).defined() ||
      !has_distinct_elements(logits)) {
    return std::nullopt;
  }
  // Checkpointing runs this again, and needs the same tensors to be saved when the recipe is gone.
  if (at::SavedTensorDefaultHooks::get_hooks()) return std::nullopt;
  const std::vector<Node*> nodes = nodes_to_product(logits.grad_fn().get());
  Steps steps = tape_of(logits).recipe_of(lazy_storage(logits));
  if (nodes.empty() || steps.empty() || !has_whole_rows(logits, steps.back()) ||
      !are_derivatives_of(nodes, steps) || std::ranges::any_of(nodes, is_observed)) {
    return std::nullopt;
  }
  const std::optional<Transform> transform = transform_of(steps);
  if (!transform || (losses_to_leave > 0 && losses_to_leave-- > 0)) return std::nullopt;
  const size_t first = nodes.back()->num_outputs() - 2;  // a bias comes before the matrices
  const auto operand = [&](size_t i) {
    return standing_for(steps[0].arguments[i], nodes.back()->next_edge(i));
  };
  const Tensor hidden = operand(first);
  const Tensor columns = operand(first + 1);
  const std::optional<Tensor> bias = first == 0 ? std::nullopt : std::optional(operand(0));
  return HeadLoss::apply(logits, hidden, columns, bias, target,
                         c10::make_intrusive<Request>(std::move(steps), *transform, logits,
                                                      reduction, ignore_index, smoothing));
}

Tensor cross_entropy(c10::DispatchKeySet keys, const Tensor& logits, const Tensor& target,
                     const std::optional<Tensor>& weight, int64_t reduction,
                     c10::SymInt ignore_index, double smoothing) {
  // A dispatch mode, a subclass or a transform is shown the ops that it knows.
  const bool is_plain = (keys & c10::after_ADInplaceOrView_keyset).highestPriorityTypeId() ==
                        c10::DispatchKey::PrivateUse1;
  if (Recipe::any_exists() && is_plain && logits.is_privateuseone() &&
      !(weight && weight->defined())) {
    if (auto loss = try_by_blocks(logits, target, reduction, ignore_index.expect_int(), smoothing))
      return *loss;
  }
  return at::native::cross_entropy_loss_symint(logits, target, weight, reduction,
                                               std::move(ignore_index), smoothing);
}

IMPL_ON_CLAIM(aten, AutogradPrivateUse1, m) { m.impl("cross_entropy_loss", cross_entropy); }

}  // namespace

// Each block adds to the weight's gradient, so its logits should take about as much memory as that
// does. The rows are rounded up by at most a sixteenth, so that few sizes occur.
std::tuple<int64_t, int64_t> choose_head_blocks(int64_t live_rows, int64_t features,
                                                int64_t item_bytes) {
  constexpr int64_t kFewestRows = 512;
  constexpr uint64_t kMostBlocks = 32;
  const auto divide_up = [](uint64_t a, uint64_t b) { return (a + b - 1) / b; };
  const auto rows = static_cast<uint64_t>(std::max<int64_t>(live_rows, 1));
  const int64_t most_rows = std::max(kFewestRows, features * (item_bytes < 4 ? 4 : 1));
  const uint64_t blocks = std::min(std::bit_ceil(divide_up(rows, most_rows)), kMostBlocks);
  const uint64_t unit = std::max<uint64_t>(std::bit_floor(rows / blocks) / 16, 16);
  return {blocks, divide_up(rows, blocks * unit) * unit};
}

}  // namespace torch_ort::backend
