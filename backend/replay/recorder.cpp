#include "backend/replay/recorder.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/autocast_mode.h>

#include <algorithm>
#include <set>

#include "backend/device/device.h"
#include "backend/replay/replay_node.h"

namespace torch_ort::backend {
namespace {

bool is_plain(const at::Tensor& x) {
  return x.is_privateuseone() && x.layout() == at::kStrided && !x.is_nested() && x.has_storage() &&
         !at::isTensorSubclassLike(x);
}

std::optional<size_t> index_of(at::TensorList tensors, const at::Tensor& x) {
  const auto* found = std::ranges::find_if(tensors, [&](const auto& y) { return y.is_same(x); });
  return found == tensors.end() ? std::nullopt : std::optional<size_t>(found - tensors.begin());
}

const c10::TensorImpl* root_of(const at::Tensor& x) {
  return x.is_view() ? x._base().unsafeGetTensorImpl() : x.unsafeGetTensorImpl();
}

const c10::TensorImpl* gradient_of(const at::Tensor& x) {
  return x.unsafeGetTensorImpl()->grad().unsafeGetTensorImpl();
}

}  // namespace

Recorder::Before::Before(const at::Tensor& x)
    : tensor(x),
      anchor(x, 0),
      address(lazy_storage(x).address),
      version(version_of(x)),
      gradient(gradient_of(x)) {
  x.grad_fn();  // a view may make its node anew, which must not pass for one of the call's
}

Recorder::Recorder(const std::vector<at::Tensor>& arguments, const std::vector<at::Tensor>& known,
                   int64_t watched_step)
    : had_autocast_cache_(at::autocast::is_autocast_cache_enabled()) {
  for (const at::Tensor& x : arguments) {
    TORCH_CHECK(is_plain(x), "an argument is a ", x.toString(), " on ", x.device(),
                ", and no dense tensor on the ort device");
    tape_of(x).finish_recipe(lazy_storage(x));
    arguments_.emplace_back(x);
    capture_.place_of_argument(x);
  }
  for (const at::Tensor& x : known) {
    if (is_plain(x)) known_.emplace_back(x);
  }
  nodes_ = CallNodes();  // again, since a view may just have made its node
  if (watched_step >= 0) capture_.watched_step = watched_step;
  capture_.start(Capture::Mode::Call);
  // A cached cast would be made by one call, and be an outside tensor to the next.
  at::autocast::set_autocast_cache_enabled(false);
}

void Recorder::stop() {
  capture_.stop();
  at::autocast::set_autocast_cache_enabled(had_autocast_cache_);
}

void Recorder::check_unchanged(const Before& before) const {
  const at::Tensor& x = before.tensor;
  TORCH_CHECK(is_plain(x) && before.anchor.fits(x) && lazy_storage(x).address == before.address &&
                  x.storage_offset() == before.anchor.placed.view.offset,
              "the call changed the memory, the shape or `requires_grad` of an outside tensor");
  TORCH_CHECK(gradient_of(x) == before.gradient, "the call set the `grad` of a tensor");
}

Anchor& Recorder::add_anchor(const at::Tensor& tensor, uint32_t place, int64_t version) {
  TORCH_CHECK(capture_.find_place(lazy_storage(tensor)) == place,
              "the call changed the memory of an outside tensor");
  Anchor anchor(tensor, place);
  anchor.is_written = version_of(tensor) != version;
  TORCH_CHECK(!anchor.is_written || !nodes_.include_grad_fn_of(tensor),
              "an outside tensor was changed in place by an op that has a gradient");
  anchors_.push_back(tensor);
  return recording_->anchors.emplace_back(std::move(anchor));
}

void Recorder::add_outside_anchors() {
  std::set<uint32_t> anchored;
  for (const Before& before : known_) {
    const std::optional<uint32_t> place = capture_.find_place(lazy_storage(before.tensor));
    const std::optional<size_t> earlier = index_of(anchors_, before.tensor);
    if (!place || earlier >= arguments_.size()) continue;
    Anchor& anchor = add_anchor(before.tensor, *place, before.version);
    anchor.outside.emplace(before.tensor.getIntrusivePtr());
    anchor.held = before.tensor;
    anchor.argument = earlier.value_or(Anchor::kNoArgument);
    anchored.insert(*place);
  }
  for (const auto& [place, storage, weak, version] : capture_.sightings) {
    if (anchored.contains(place)) continue;
    const at::Tensor tensor(weak.lock());
    if (tensor.defined()) add_anchor(tensor, place, version).outside = weak;
    // One that autograd computed may live on in its graph, after something else has replaced it.
    has_passing_tensor_ = has_passing_tensor_ || !tensor.defined() || tensor.grad_fn();
  }
}

// A replay would go on with the old gradient once `zero_grad()` has dropped it.
void Recorder::check_gradient_unused(const Before& before) const {
  const at::Tensor& gradient = before.tensor.unsafeGetTensorImpl()->grad();
  if (!gradient.defined() || !is_plain(gradient)) return;
  const auto is_gradient = [&](const Capture::Sighting& sighting) {
    return sighting.storage.is_alias_of(gradient.storage());
  };
  TORCH_CHECK(std::ranges::none_of(capture_.sightings, is_gradient),
              "it uses the `grad` of a tensor; pass gradients as arguments");
}

size_t Recorder::source_for(const at::Tensor& tensor, bool is_differentiable) {
  if (const auto anchor = index_of(anchors_, tensor)) return *anchor;
  if (const auto made = index_of(made_, tensor)) return anchors_.size() + *made;
  TORCH_CHECK(!is_differentiable || nodes_.include_grad_fn_of(tensor),
              "a result requires gradients, but the call did not compute it");
  Recording::Made made{capture_.locate(tensor), is_differentiable};
  const auto is_alias = [&](const at::Tensor& other) { return other.is_alias_of(tensor); };
  if (const auto anchor = std::ranges::find_if(anchors_, is_alias); anchor != anchors_.end()) {
    made.shares_version = anchor - anchors_.begin();
  } else if (const auto earlier = std::ranges::find_if(made_, is_alias); earlier != made_.end()) {
    made.shares_version = anchors_.size() + (earlier - made_.begin());
  }
  recording_->made.push_back(std::move(made));
  made_.push_back(tensor);
  return anchors_.size() + made_.size() - 1;
}

// Tensors that share memory must be views of one, or autograd would not know that a write to one
// changes the others.
Recording::Result Recorder::describe(const at::Tensor& result, at::TensorList all) {
  if (index_of(anchors_, result)) return {source_for(result, false)};
  const bool is_differentiable = result.grad_fn() != nullptr;
  TORCH_CHECK(is_differentiable || !result.requires_grad() || result.is_view(),
              "a result is a new leaf of autograd's graph");
  const auto is_relative = [&](const at::Tensor& x) {
    return !x.is_same(result) && x.is_alias_of(result) && x.requires_grad() == is_differentiable &&
           (is_differentiable || root_of(x) == root_of(result));
  };
  std::vector<at::Tensor> bases;
  std::ranges::copy_if(anchors_, std::back_inserter(bases), is_relative);
  if (bases.empty() && result.is_view() && std::ranges::any_of(all, is_relative)) {
    bases.emplace_back(result._base());
  }
  const auto base = std::ranges::find_if(bases, [&](const at::Tensor& x) {
    return is_differentiable ? is_plain_view_of(result, x) : x.dtype() == result.dtype();
  });
  if (base != bases.end()) return {source_for(*base, is_differentiable), capture_.locate(result)};
  TORCH_CHECK(!is_differentiable || bases.empty(),
              "a result is a view with a derivative or a hook of its own");
  return {source_for(result, is_differentiable)};
}

c10::intrusive_ptr<Recording> Recorder::finish(const std::vector<at::Tensor>& results) {
  TORCH_CHECK(capture_.refusal.empty(), capture_.refusal);
  TORCH_CHECK(recording_->modes == current_modes(), "the call changed a setting of PyTorch's");
  for (const Before& before : known_) check_unchanged(before);
  for (const Before& before : arguments_) {
    check_unchanged(before);
    const size_t position = anchors_.size();
    add_anchor(before.tensor, capture_.place_of_argument(before.tensor), before.version).argument =
        position;
  }
  for (const at::Tensor& x : results) {
    TORCH_CHECK(is_plain(x) && !x.is_conj() && !x.is_neg(), "a result is a ", x.toString(), " on ",
                x.device(), ", and no dense tensor on the ort device");
    capture_.locate(x);
  }
  add_outside_anchors();
  for (const at::Tensor& x : results) recording_->results.push_back(describe(x, results));
  recording_->script = std::exchange(capture_.script, {});
  recording_->places = capture_.places;
  for (const Capture::NotedDraw& noted : capture_.draws) {
    recording_->generators.push_back(noted.generator);
  }
  return recording_;
}

void Recorder::find_saved(Derivative& derivative, size_t forward_places) const {
  std::set<uint32_t> used;
  std::set<uint32_t> written;  // as a batch norm's count is, when checkpointing runs it again
  for (const Script::Step& step : derivative.script.steps) {
    for (const StoredOp::Mention& mention : step.op.mentions) {
      used.insert(mention.place);
      if (mention.is_result) written.insert(mention.place);
    }
  }
  for (const uint32_t place : used) {
    const bool is_recipe = std::ranges::count(capture_.recipes, place, &PlacedRecipe::place) != 0;
    if (place < forward_places || is_recipe) derivative.saved.push_back(place);
  }
  const Recording& recording = *recording_;
  for (size_t i = 0; i < anchors_.size() + made_.size(); ++i) {
    const uint32_t place = i < anchors_.size() ? recording.anchors[i].placed.place
                                               : recording.made[i - anchors_.size()].placed.place;
    if (used.contains(place) && !written.contains(place)) derivative.watched.push_back(i);
  }
}

// An offset that the function takes for granted, as in `as_strided`, shows only if it differs.
void Recorder::allow_moves(const Recording& earlier) {
  const std::vector<int64_t> shifts = recording_->shifts_to(earlier);
  std::vector<std::pair<int64_t, int64_t>> covered(capture_.places.size(), {INT64_MAX, 0});
  for (const Anchor& anchor : recording_->anchors) {
    auto& [first, end] = covered[anchor.placed.place];
    if (anchor.span == 0) continue;
    first = std::min(first, anchor.placed.view.offset_in_bytes());
    end = std::max(end, anchor.placed.view.offset_in_bytes() + anchor.span);
  }
  for (Anchor& anchor : recording_->anchors) {
    const Place& place = capture_.places[anchor.placed.place];
    const auto [first, end] = covered[anchor.placed.place];
    anchor.is_bounded = first <= place.first && place.end <= end;
    anchor.can_move = shifts[anchor.placed.place] != 0;
  }
}

// `outputs` are sources.
std::shared_ptr<const Derivative> Recorder::differentiate(std::vector<size_t> outputs) {
  std::vector<at::Tensor> results;
  results.reserve(outputs.size());
  for (const size_t output : outputs) results.push_back(made_[output - anchors_.size()]);
  const size_t sightings = capture_.sightings.size();
  Derivative derivative = nodes_.capture_backward(capture_, results, anchors_);
  TORCH_CHECK(sightings == capture_.sightings.size(),
              "the backward pass uses an outside tensor that the forward pass does not");
  derivative.places = capture_.places;
  derivative.outputs = std::move(outputs);
  derivative.is_differentiated_twice = recording_->is_differentiated_twice;
  find_saved(derivative, recording_->places.size());
  std::vector<bool> is_gradient(capture_.places.size());
  for (const std::optional<PlacedView>& gradient : derivative.gradients) {
    if (gradient) is_gradient[gradient->place] = true;
  }
  find_last_uses(derivative.script, std::move(is_gradient));
  return std::make_shared<const Derivative>(std::move(derivative));
}

void Recorder::complete(const c10::intrusive_ptr<Recording>& earlier) {
  Recording& recording = *recording_;
  recording.is_differentiated_twice = earlier->is_differentiated_twice;
  TORCH_CHECK(!*recording.is_differentiated_twice, "its gradients are differentiated again");
  TORCH_CHECK(!has_passing_tensor_,
              "it uses a temporary tensor that is no argument, and that no module or variable has");
  for (const Before& before : known_) check_gradient_unused(before);
  for (const Before& before : arguments_) check_gradient_unused(before);
  std::vector<at::Tensor> results;
  std::vector<size_t> sources;
  for (size_t i = 0; i < made_.size(); ++i) {
    if (!recording.made[i].is_differentiable) continue;
    results.push_back(made_[i]);
    sources.push_back(anchors_.size() + i);
  }
  for (std::vector<size_t>& group : nodes_.group(results)) {
    for (size_t& member : group) member = sources[member];
    recording.derivatives.push_back(differentiate(std::move(group)));
  }
  allow_moves(*earlier);
  recording.places = capture_.places;
  recording.recipes = capture_.recipes;

  std::vector<bool> kept(recording.places.size());
  for (const auto& derivative : recording.derivatives) {
    for (const uint32_t place : derivative->saved) kept[place] = true;
  }
  for (const Recording::Made& made : recording.made) kept[made.placed.place] = true;
  for (const PlacedRecipe& recipe : recording.recipes) {
    for (const PlacedView& operand : recipe.operands) kept[operand.place] = true;
  }
  find_last_uses(recording.script, std::move(kept));
}

void Recorder::watch_results() {
  for (size_t i = 0; i < made_.size(); ++i) {
    // With a hook on them, logits could not stay a recipe.
    if (recording_->made[i].is_differentiable && !lazy_storage(made_[i]).recipe) {
      watch_for_second_derivative(made_[i], recording_->is_differentiated_twice);
    }
  }
}

c10::List<bool> Recorder::uses(const std::vector<at::Tensor>& tensors) const {
  c10::List<bool> used;
  for (const at::Tensor& x : tensors) {
    used.push_back(!is_plain(x) || capture_.find_place(lazy_storage(x)));
  }
  return used;
}

bool Recorder::has_survivors() const {
  const std::vector<Recording::Made>& made = recording_->made;
  if (std::ranges::any_of(made, &Recording::Made::is_differentiable)) return false;
  for (uint32_t number = 0; number < capture_.places.size(); ++number) {
    const Place& place = capture_.places[number];
    const auto is_here = [&](const Recording::Made& each) { return each.placed.place == number; };
    if (place.kind == Place::Kind::Made && storage_at(place.address) != nullptr &&
        std::ranges::none_of(made, is_here)) {
      return true;
    }
  }
  return false;
}

}  // namespace torch_ort::backend
