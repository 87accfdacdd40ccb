#include "backend/lazy/capture.h"

#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>

#include "backend/lazy/arguments.h"

namespace torch_ort::backend {
namespace {

constexpr size_t kMostReadBytes = 4096;
constexpr size_t kMostConstantBytes = size_t{16} << 20;

}  // namespace

std::string bytes_of_values(const at::Tensor& values) {
  const runtime::PlainDispatch plain;
  const at::Tensor dense = values.cpu().contiguous();
  return {static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()};
}

void Capture::refuse(std::string_view reason) {
  Capture* capture = current_;
  if (capture == nullptr) return;
  TORCH_CHECK(capture->runs_ops(), reason, ", which is not possible while a graph is captured");
  capture->refusal = c10::str(reason, ", at ", find_user_line());
  capture->stop();
}

void Capture::start(Mode mode) {
  TORCH_CHECK(current_ == nullptr, "this thread is already capturing ops");
  current_ = this;
  mode_ = mode;
  graph_task_ = -1;
}

void Capture::stop() {
  if (current_ == this) current_ = nullptr;
}

void Capture::expect_op() {
  if (script.steps.size() == watched_step) watched_line = find_user_line();
  const int task = torch::autograd::get_current_graph_task_id();
  if (task == -1 || mode_ == Mode::Graph) return;
  if (mode_ == Mode::Backward && graph_task_ == -1) graph_task_ = task;
  if (task != graph_task_) refuse("a backward pass ran inside the call");
}

std::pair<uint32_t, bool> Capture::add_place(const LazyStorage& storage) {
  const auto [entry, is_new] = numbers_.try_emplace(storage.address, places.size());
  if (is_new) {
    const bool is_made = std::greater_equal()(storage.address, first_address_) &&
                         storage.is_blank() && storage.slot == LazyStorage::kNoSlot;
    places.push_back({is_made ? Place::Kind::Made : Place::Kind::Outside, storage.device,
                      storage.bytes, storage.address});
  }
  return {entry->second, is_new};
}

uint32_t Capture::place_of_argument(const at::Tensor& tensor) {
  return add_place(lazy_storage(tensor)).first;
}

std::optional<uint32_t> Capture::find_place(const LazyStorage& storage) const {
  const auto found = numbers_.find(storage.address);
  return found == numbers_.end() ? std::nullopt : std::optional(found->second);
}

PlacedView Capture::locate(const at::Tensor& tensor) {
  const LazyStorage& storage = lazy_storage(tensor);
  const auto [number, is_new] = add_place(storage);
  PlacedView located{number, View(tensor)};
  Place& place = places[number];
  if (tensor.numel() != 0) {
    place.first = std::min(place.first, located.view.offset_in_bytes());
    place.end = std::max(place.end, static_cast<int64_t>(extent_in_bytes(tensor)));
  }
  place.alignment = std::max(place.alignment, static_cast<int64_t>(tensor.itemsize()));
  if (is_new && place.kind == Place::Kind::Outside) {
    const at::Tensor root(tensor.is_view() ? tensor._base() : tensor);
    const bool is_on_place = root.has_storage() && root.is_alias_of(tensor);
    const WeakTensor weak((is_on_place ? root : tensor).getIntrusivePtr());
    sightings.push_back({number, tensor.storage(), weak, version_of(tensor)});
  } else if (is_new && storage.recipe) {
    note_recipe(number, storage);
  }
  return located;
}

void Capture::note_recipe(uint32_t place, const LazyStorage& storage) {
  PlacedRecipe recipe{place, storage.recipe->steps_to(storage)};
  for (c10::IValue& argument : recipe.steps.front().arguments) {
    if (argument.isTensor()) recipe.operands.push_back(locate(std::move(argument).toTensor()));
  }
  recipes.push_back(std::move(recipe));
}

bool Capture::add(Tape& tape, const OpCall& call, const CallFacts& facts,
                  std::optional<OpSite> site) {
  const auto note = [&](const at::Tensor& x) {
    if (x.is_privateuseone() && x.numel() != 0) locate(x);
  };
  for (const c10::IValue& argument : call.arguments) for_each_tensor(argument, note);
  std::ranges::for_each(call.results, note);
  std::optional<StoredOp> op =
      Trace::store(call, [&](const LazyStorage& storage) { return numbers_.at(storage.address); });
  if (!op) return false;

  ResultSet sources = sources_of_node ? sources_of_node() : ResultSet();
  for (const StoredOp::Mention& mention : op->mentions) sources |= places[mention.place].sources;
  for (const StoredOp::Mention& mention : op->mentions) {
    if (!mention.is_result) continue;
    Place& place = places[mention.place];
    place.is_written = true;
    place.sources = sources;
    has_written_outside_ = has_written_outside_ || place.kind == Place::Kind::Outside;
  }
  script.steps.push_back({std::move(*op), facts, &tape, last_draw_, std::move(site), sources});
  return true;
}

// Checkpointing makes the same draws again in the backward pass.
void Capture::note_draw(const at::Generator& generator, Draw draw) {
  const auto is_same = [&](const NotedDraw& noted) {
    return noted.generator == generator && noted.draw.seed == draw.seed &&
           noted.draw.offset == draw.offset;
  };
  const auto found = mode_ == Mode::Backward ? std::ranges::find_if(draws, is_same) : draws.end();
  last_draw_ = found - draws.begin();
  if (found == draws.end()) draws.push_back({generator, draw});
}

void Capture::note_constant(const c10::Storage& storage) {
  if (storage.nbytes() > kMostConstantBytes) return refuse("a large tensor was uploaded");
  Place& place = places[add_place(lazy_storage(storage)).first];
  place.kind = Place::Kind::Constant;
  place.constant = storage;
}

bool Capture::admits_read(const at::Tensor& tensor) {
  const auto refuse_read = [](std::string_view reason) {
    refuse(reason);
    return false;
  };
  if (!runs_ops()) return refuse_read("a value was read");
  if (!at::isIntegralType(tensor.scalar_type(), /*includeBool=*/true)) {
    return refuse_read("a floating-point value was read");
  }
  if (tensor.nbytes() > kMostReadBytes) return refuse_read("a large tensor was read");
  // A replay that got another answer could not take the write back.
  return !has_written_outside_ ||
         refuse_read("a value was read after an argument or a buffer had been written");
}

void Capture::note_read(const at::Tensor& tensor, const at::Tensor& values) {
  script.reads.push_back({script.steps.size(), locate(tensor), bytes_of_values(values)});
}

}  // namespace torch_ort::backend
