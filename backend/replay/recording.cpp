#include "backend/replay/recording.h"

#include <c10/util/hash.h>

#include <algorithm>

#include "backend/device/device.h"
#include "backend/lazy/capture.h"
#include "backend/replay/replay_node.h"
#include "runtime/counters.h"

namespace torch_ort::backend {
namespace {

std::string contents_of(const c10::Storage& constant) {
  const NativeWork work(constant.device());
  const auto count = static_cast<int64_t>(constant.nbytes());
  return bytes_of_values(materialize(runtime::bytes_of(constant, count)));
}

// Whether `a` is `b`, once its tensors are moved by the shifts of their places.
bool is_same_op(const StoredOp& a, const StoredOp& b, std::span<const int64_t> shifts) {
  if (a.words != b.words || a.scalars != b.scalars || a.mentions != b.mentions) return false;
  std::vector<int64_t> integers = a.integers;
  for (const StoredOp::Mention& mention : a.mentions) {
    integers[mention.offset] += shifts[mention.place] / graph::info(mention.dtype).bytes;
  }
  return integers == b.integers;
}

size_t bytes_of(const Script& script) {
  size_t bytes = 0;
  for (const Script::Step& step : script.steps) {
    const StoredOp& op = step.op;
    bytes += sizeof(step) + op.mentions.size() * sizeof(StoredOp::Mention) +
             (op.words.size() + op.integers.size() + op.scalars.size()) * sizeof(int64_t);
  }
  for (const Script::Read& read : script.reads) bytes += sizeof(read) + read.answer.size();
  return bytes;
}

}  // namespace

Anchor::Anchor(const at::Tensor& tensor, uint32_t place)
    : placed{place, View(tensor)},
      span(tensor.numel() == 0
               ? 0
               : static_cast<int64_t>(extent_in_bytes(tensor)) - placed.view.offset_in_bytes()),
      keys(tensor.key_set()),
      requires_grad(tensor.requires_grad()) {}

bool Anchor::fits(const at::Tensor& tensor) const {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const View& view = placed.view;
  return impl.key_set() == keys && impl.dtype() == view.dtype && impl.sizes().equals(view.sizes) &&
         impl.strides().equals(view.strides) && impl.requires_grad() == requires_grad;
}

bool Anchor::bind(const at::Tensor& tensor, const Place& place, Frame& frame) const {
  if (!fits(tensor)) return false;
  const LazyStorage& storage = lazy_storage(tensor);
  const auto bytes = static_cast<int64_t>(storage.bytes);
  const int64_t start = tensor.storage_offset() * static_cast<int64_t>(tensor.itemsize());
  const int64_t shift = start - placed.view.offset_in_bytes();
  const bool is_within =
      is_bounded ? span == 0 || start + span <= bytes : shift == 0 && storage.bytes == place.bytes;
  const bool is_aligned = ((shift | bytes) & (place.alignment - 1)) == 0;
  return storage.device == place.device && is_within && is_aligned && (can_move || shift == 0) &&
         frame.bind(placed.place, tensor.storage(), shift);
}

// `locked` keeps the tensors alive that the recording does not hold.
bool Recording::bind(const std::vector<at::Tensor>& arguments, Frame& frame,
                     std::vector<const at::Tensor*>& sources,
                     std::deque<at::Tensor>& locked) const {
  for (const Anchor& anchor : anchors) {
    const at::Tensor* tensor = &anchor.held;
    if (!anchor.outside) {
      tensor = &arguments.at(anchor.argument);
    } else if (!anchor.held.defined()) {
      tensor = &locked.emplace_back(anchor.outside->lock());
    }
    const bool is_as_passed =
        anchor.argument == Anchor::kNoArgument || arguments.at(anchor.argument).is_same(*tensor);
    if (!tensor->defined() || !is_as_passed ||
        !anchor.bind(*tensor, places[anchor.placed.place], frame)) {
      return false;
    }
    sources.push_back(tensor);
  }
  return true;
}

std::optional<std::vector<at::Tensor>> Recording::replay(const std::vector<at::Tensor>& arguments) {
  if (modes != current_modes() || *is_differentiated_twice) return std::nullopt;
  Frame frame(places);
  std::vector<const at::Tensor*> sources;
  sources.reserve(anchors.size() + made.size());
  std::deque<at::Tensor> locked;
  if (!bind(arguments, frame, sources, locked)) return std::nullopt;
  frame.take_draws(generators);
  if (!frame.play(script)) {
    frame.give_draws_back(generators);
    return std::nullopt;
  }
  for (const PlacedRecipe& recipe : recipes) frame.make_again(recipe);
  for (size_t i = 0; i < anchors.size(); ++i) {
    if (anchors[i].is_written) sources[i]->unsafeGetTensorImpl()->bump_version();
  }

  std::vector<at::Tensor> tensors;
  tensors.reserve(made.size());  // `sources` points into it
  for (const auto& [placed, is_differentiable, shares_version] : made) {
    const at::Tensor& tensor = tensors.emplace_back(frame.tensor(placed));
    if (shares_version && !tensor.is_inference() && !sources[*shares_version]->is_inference()) {
      tensor.unsafeGetTensorImpl()->set_version_counter(
          sources[*shares_version]->unsafeGetTensorImpl()->version_counter());
    }
    sources.push_back(&tensor);
  }
  for (const auto& derivative : derivatives) attach_node(derivative, frame, sources);

  std::vector<at::Tensor> returned;
  returned.reserve(results.size());
  for (const auto& [source, placed] : results) {
    if (!placed) {
      returned.push_back(*sources[source]);
      continue;
    }
    const View& view = placed->view;
    const int64_t offset = view.offset_after(frame.shift_of(placed->place));
    returned.push_back(sources[source]->as_strided(view.sizes, view.strides, offset));
  }
  ++runtime::counters().calls_replayed;
  return returned;
}

std::vector<int64_t> Recording::shifts_to(const Recording& other) const {
  std::vector<int64_t> shifts(places.size());
  for (size_t i = 0; i < std::min(anchors.size(), other.anchors.size()); ++i) {
    if (anchors[i].outside) break;
    const auto& [place, view] = anchors[i].placed;
    shifts[place] = other.anchors[i].placed.view.offset_in_bytes() - view.offset_in_bytes();
  }
  return shifts;
}

// Both calls have the place. One that loads data gets other constants, or other outside tensors.
bool Recording::has_same_storage(uint32_t place, const Recording& other) const {
  const Place& own = places[place];
  const Place& theirs = other.places[place];
  if (own.kind != theirs.kind) return false;
  if (own.kind == Place::Kind::Made) return own.bytes == theirs.bytes;
  if (own.constant) return contents_of(own.constant) == contents_of(theirs.constant);
  if (own.address == theirs.address) return true;
  const auto on_place = [&](const Anchor& anchor) { return anchor.placed.place == place; };
  const auto a = std::ranges::find_if(anchors, on_place);
  const auto b = std::ranges::find_if(other.anchors, on_place);
  return a != anchors.end() && b != other.anchors.end() && a->outside == b->outside;
}

int64_t Recording::difference(const c10::intrusive_ptr<Recording>& other) const {
  const std::vector<int64_t> shifts = shifts_to(*other);
  const std::vector<Script::Step>& theirs = other->script.steps;
  const auto is_same_place = [&](const StoredOp::Mention& mention) {
    return has_same_storage(mention.place, *other);
  };
  for (size_t i = 0; i < script.steps.size(); ++i) {
    const Script::Step& step = script.steps[i];
    if (i == theirs.size() || step.tape != theirs[i].tape ||
        !is_same_op(step.op, theirs[i].op, shifts) ||
        !std::ranges::all_of(step.op.mentions, is_same_place)) {
      return static_cast<int64_t>(i);
    }
  }
  const auto is_same_tensor = [&](const PlacedView& a, const PlacedView& b) {
    View moved = a.view;
    moved.offset = a.view.offset_after(shifts[a.place]);
    return a.place == b.place && moved == b.view && has_same_storage(a.place, *other);
  };
  const auto tensor_of = [](const Recording& recording) {
    return [&recording](const Result& result) {
      const size_t anchors = recording.anchors.size();
      return result.view.value_or(result.source < anchors
                                      ? recording.anchors[result.source].placed
                                      : recording.made[result.source - anchors].placed);
    };
  };
  const bool is_same = script.steps.size() == theirs.size() && generators == other->generators &&
                       std::ranges::equal(script.reads, other->script.reads, is_same_tensor,
                                          &Script::Read::tensor, &Script::Read::tensor) &&
                       std::ranges::equal(results, other->results, is_same_tensor, tensor_of(*this),
                                          tensor_of(*other));
  return is_same ? -1 : std::ssize(script.steps);
}

int64_t Recording::answers() const {
  size_t hash = 0;
  for (const Script::Read& read : script.reads) hash = c10::get_hash(hash, read.answer);
  return static_cast<int64_t>(hash);
}

int64_t Recording::bytes() const {
  size_t bytes = bytes_of(script) + anchors.size() * sizeof(Anchor);
  for (const Place& place : places) bytes += sizeof(place) + (place.constant ? place.bytes : 0);
  for (const auto& derivative : derivatives) {
    bytes += bytes_of(derivative->script) + derivative->places.size() * sizeof(Place);
  }
  return static_cast<int64_t>(bytes);
}

}  // namespace torch_ort::backend
