#include "backend/replay/derivative.h"

#include <ATen/ExpandUtils.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>
#include <map>
#include <set>

#include "backend/device/allocator.h"
#include "backend/device/generator.h"
#include "backend/lazy/autograd_state.h"
#include "backend/replay/make_node.h"

namespace torch_ort::backend {
namespace {

using torch::autograd::CreationMeta;
using torch::autograd::Edge;
using torch::autograd::edge_list;
using torch::autograd::Node;
using torch::autograd::variable_list;
using torch::autograd::impl::gradient_edge;

bool is_among(const Node& node, const CallNodes& nodes) {
  // A leaf's node has the highest number there is.
  return node.sequence_nr() >= nodes.first_sequence_number && node.sequence_nr() != UINT64_MAX &&
         node.thread_id() == nodes.thread;
}

// Stands for an anchor while a backward pass is captured, so that the anchor's hooks are not
// called.
struct Sink final : Node {
  variable_list apply(variable_list&& /*gradients*/) override { return {}; }
};

bool has_hooks(Node& node) {
  return !node.tensor_pre_hooks().empty() || !node.retains_grad_hooks().empty() ||
         !node.pre_hooks().empty() || !node.post_hooks().empty();
}

// The call's nodes, each with the results that it is reached from.
std::map<Node*, ResultSet> find_nodes(at::TensorList results, const CallNodes& nodes) {
  TORCH_CHECK(results.size() <= ResultSet().size(), "too many results require gradients");
  std::map<Node*, ResultSet> found;
  for (size_t i = 0; i < results.size(); ++i) {
    for (std::vector<Node*> waiting{results[i].grad_fn().get()}; !waiting.empty();) {
      Node* node = waiting.back();
      waiting.pop_back();
      if (node == nullptr || !is_among(*node, nodes) || found[node][i]) continue;
      TORCH_CHECK(!has_hooks(*node), "a backward hook was registered inside the call");
      found[node][i] = true;
      for (const Edge& edge : node->next_edges()) waiting.push_back(edge.function.get());
    }
  }
  return found;
}

// While it lives, the edges that leave a call's graph end at sinks.
class Boundary {
 public:
  explicit Boundary(at::TensorList anchors) : anchors_(anchors) {
    for (size_t i = 0; i < anchors.size(); ++i) {
      if (anchors[i].requires_grad()) anchor_at_.emplace(gradient_edge(anchors[i]), i);
    }
  }
  Boundary(const Boundary&) = delete;
  Boundary& operator=(const Boundary&) = delete;
  ~Boundary() {
    for (auto& [edge, original] : replaced_) *edge = std::move(original);
  }

  // Returns false if the edge leads to no anchor.
  bool cut(Edge& edge) {
    const auto anchor = anchor_at_.find(edge);
    if (anchor == anchor_at_.end()) return false;
    Edge& sink = sinks[anchor->second];
    if (!sink.is_valid()) {
      const auto node = make_node<Sink>();
      sink = Edge(node, node->add_input_metadata(anchors_[anchor->second]));
    }
    replaced_.emplace_back(&edge, std::exchange(edge, sink));
    return true;
  }

  std::map<size_t, Edge> sinks;  // by anchor

 private:
  at::TensorList anchors_;
  std::unordered_map<Edge, size_t> anchor_at_;
  std::vector<std::pair<Edge*, Edge>> replaced_;
};

// As after `requires_grad_()` on an intermediate result. No one can look at its gradient.
bool is_leaf_made_by_call(Node* node, const Capture& capture) {
  const auto* leaf = dynamic_cast<torch::autograd::AccumulateGrad*>(node);
  if (leaf == nullptr || !leaf->variable.is_privateuseone()) return false;
  const std::optional<uint32_t> place = capture.find_place(lazy_storage(leaf->variable));
  return place && capture.places[*place].kind == Place::Kind::Made;
}

// Each gets a storage of its own, since autograd may make it a `.grad` and add to it in place.
std::vector<std::optional<PlacedView>> locate_gradients(Capture& capture, variable_list gradients,
                                                        size_t forward_places) {
  std::vector<std::optional<PlacedView>> located;
  std::set<uint32_t> taken;
  for (const at::Tensor& gradient : gradients) {
    std::optional<PlacedView>& placed = located.emplace_back();
    if (!gradient.defined()) continue;
    TORCH_CHECK(gradient.layout() == at::kStrided, "a gradient is sparse");
    placed = capture.locate(gradient);
    const bool is_new =
        placed->place >= forward_places && capture.places[placed->place].kind == Place::Kind::Made;
    if (!is_new || gradient.is_conj() || gradient.is_neg() || !taken.insert(placed->place).second) {
      placed = capture.locate(gradient.clone());
    }
  }
  return located;
}

}  // namespace

CallNodes::CallNodes()
    : first_sequence_number(at::sequence_number::peek()),
      thread(at::RecordFunction::currentThreadId()) {}

bool CallNodes::include_grad_fn_of(const at::Tensor& tensor) const {
  return tensor.grad_fn() && is_among(*tensor.grad_fn(), *this);
}

std::vector<std::vector<size_t>> CallNodes::group(at::TensorList results) const {
  std::vector<ResultSet> sets;
  for (const auto& [node, sources] : find_nodes(results, *this)) {
    ResultSet joined = sources;
    std::erase_if(sets, [&](const ResultSet& set) {
      if ((set & joined).none()) return false;
      joined |= set;
      return true;
    });
    sets.push_back(joined);
  }
  std::vector<std::vector<size_t>> groups;
  for (const ResultSet& set : sets) {
    std::vector<size_t>& group = groups.emplace_back();
    for (size_t i = 0; i < results.size(); ++i) {
      if (set[i]) group.push_back(i);
    }
  }
  std::ranges::sort(groups);
  return groups;
}

Derivative CallNodes::capture_backward(Capture& capture, at::TensorList results,
                                       at::TensorList anchors) const {
  edge_list roots;
  for (const at::Tensor& result : results) roots.push_back(gradient_edge(result));
  const std::map<Node*, ResultSet> nodes = find_nodes(results, *this);
  Boundary boundary(anchors);
  for (const auto& [node, sources] : nodes) {
    for (Edge& edge : node->next_edges()) {
      if (!edge.is_valid() || nodes.contains(edge.function.get())) continue;
      TORCH_CHECK(boundary.cut(edge) || is_leaf_made_by_call(edge.function.get(), capture),
                  "a gradient goes to a tensor that is no plain argument or weight on the device");
    }
  }

  Derivative derivative;
  edge_list sinks;
  for (const auto& [anchor, sink] : boundary.sinks) {
    derivative.inputs.push_back(anchor);
    sinks.push_back(sink);
  }
  const size_t forward_places = capture.places.size();
  const size_t forward_draws = capture.draws.size();
  variable_list given;
  for (const at::Tensor& result : results) {
    given.push_back(new_tensor(result.sizes(),
                               at::infer_dense_strides(result.sizes(), result.strides()),
                               result.scalar_type(), result.device()));
    const PlacedView& placed = derivative.given.emplace_back(capture.locate(given.back()));
    capture.places[placed.place].sources.set(given.size() - 1);
  }
  if (sinks.empty()) return derivative;

  capture.sources_of_node = [&] {
    // What checkpointing computes again, under its hooks, may serve other nodes too.
    const auto node = nodes.find(torch::autograd::get_current_node().get());
    const bool is_recomputing = !at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
    return node == nodes.end() || is_recomputing ? ResultSet() : node->second;
  };
  capture.start(Capture::Mode::Backward);
  const auto stop = c10::make_scope_exit([&] {
    capture.stop();
    capture.sources_of_node = nullptr;
    for (; capture.draws.size() > forward_draws; capture.draws.pop_back()) {
      give_back(capture.draws.back().generator, capture.draws.back().draw);
    }
  });
  const c10::AutoGradMode without_gradients(false);
  keep_backward_on_this_thread();
  const c10::impl::ExcludeDispatchKeyGuard without_autocast(c10::autocast_dispatch_keyset);
  variable_list gradients = torch::autograd::Engine::get_default_engine().execute(
      roots, given, /*keep_graph=*/true, /*create_graph=*/false, /*accumulate_grad=*/false, sinks);
  derivative.gradients = locate_gradients(capture, std::move(gradients), forward_places);
  for (size_t i = forward_draws; i < capture.draws.size(); ++i) {
    derivative.generators.push_back(capture.draws[i].generator);
  }
  derivative.script = std::exchange(capture.script, {});
  derivative.has_checks = std::ranges::any_of(
      derivative.script.steps, [](const Script::Step& step) { return step.op.op->has_checks; });
  return derivative;
}

bool is_plain_view_of(const at::Tensor& view, const at::Tensor& base) {
  const auto* made = torch::autograd::impl::get_view_autograd_meta(view);
  if (!view.is_view() || made->get_creation_meta() == CreationMeta::IN_CUSTOM_FUNCTION ||
      view.dtype() != base.dtype() || !base.requires_grad() || !view.is_alias_of(base)) {
    return false;
  }
  const Edge end = gradient_edge(base);
  for (Edge edge = gradient_edge(view); edge != end; edge = Edge(edge.function->next_edge(0))) {
    if (!edge.is_valid() || edge.function->num_outputs() != 1 || has_hooks(*edge.function))
      return false;
  }
  return true;
}

}  // namespace torch_ort::backend
