#include "runtime/cuda/replays.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <set>

#include "runtime/aten/math_settings.h"
#include "runtime/counters.h"
#include "runtime/library/library.h"

namespace torch_ort::runtime::cuda {
namespace {

using graph::Ints;

// A piece is captured once it has run this often, and has more steps than a replay costs.
constexpr int64_t kRunsUntilHot = 3;
constexpr size_t kFewestStepsToCapture = 3;
constexpr size_t kCapturesPerShelf = 16;
constexpr size_t kMostShelves = 512;
constexpr int64_t kMostFailedCaptures = 3;
constexpr size_t kGridWords = 3;

thread_local bool thread_replays = true;

std::string_view first_line(const std::exception& error) {
  const std::string_view cause = error.what();
  return cause.substr(0, cause.find('\n'));
}

}  // namespace

bool allow_replays(bool allowed) { return std::exchange(thread_replays, allowed); }

struct Replays::Captured {
  std::unique_ptr<Capture> capture;  // null if its key has come only once
  Ints original;                     // the launches as they were captured
  Ints current;                      // and as they have been updated since
};

struct Replays::Shelf {
  int64_t runs = 0;
  int64_t generation = 0;  // the driver's, when its captures were made
  bool has_captured = false;
  WordsCache<Captured> captures{kCapturesPerShelf};
};

Replays::Replays(const Configuration& configuration, const KernelPlan& plan, const Kernels& kernels,
                 const Piece& piece)
    : configuration_(configuration),
      plan_(plan),
      kernels_(kernels),
      piece_(piece),
      launches_(std::span(plan.launches)
                    .subspan(piece.first_launch, piece.end_launch - piece.first_launch)),
      may_capture_(configuration.captures &&
                   piece.end_step - piece.first_step >= kFewestStepsToCapture),
      may_update_(configuration.choices.updates_replays),
      shelves_(kMostShelves) {
  std::set<int64_t> sizes;
  std::set<plan::BufferId> buffers;
  const auto see = [&](const plan::TensorView& view) {
    const auto& [buffer, strides, offset] = view.placement;
    buffers.insert(buffer);
    for (const graph::Shape& dims : {view.type.shape, strides, {offset}}) {
      for (const graph::Dim& dim : dims) {
        if (!dim.is_number()) sizes.insert(dim.symbol_index());
      }
    }
  };
  for (size_t step = piece.first_step; step < piece.end_step; ++step) {
    const auto* call = std::get_if<plan::LibraryCall>(&plan.steps[step]);
    if (call == nullptr) continue;
    std::ranges::for_each(call->operands, see);
    for (const auto& [index, result] : call->results) see(result);
  }
  tracked_sizes_.assign(sizes.begin(), sizes.end());
  buffers_.assign(buffers.begin(), buffers.end());
}

std::shared_ptr<Replays::Shelf> Replays::shelf_for(const Pass& pass) {
  if (!may_update_) return std::make_shared<Shelf>();
  Ints key;
  for (const int64_t entry : tracked_sizes_) key.push_back(pass.sizes[entry]);
  std::weak_ptr<Shelf>* kept = shelves_.find(key);
  if (kept == nullptr) kept = &shelves_.insert(std::move(key), {});
  std::shared_ptr<Shelf> shelf = kept->lock();
  if (!shelf) *kept = shelf = std::make_shared<Shelf>();
  return shelf;
}

// A capture also holds the settings by which ATen chose its kernels, and a graph from
// torch.compile runs under the present ones.
Ints Replays::key_of(const Pass& pass) const {
  Ints key{static_cast<int64_t>(current_math_settings())};
  for (const plan::BufferId buffer : buffers_) key.push_back(pass.addresses[buffer]);
  if (!may_update_) key.insert(key.end(), description_.begin(), description_.end());
  return key;
}

// A result that has a place in the plan may still be allocated first, and then be copied there.
int64_t Replays::library_bytes(const Pass& pass) const {
  const plan::Memory& memory = plan_.memory;
  const auto owned_by_library = [&](const std::vector<plan::BufferId>& ids) {
    int64_t bytes = 0;
    for (const plan::BufferId id : ids) {
      const plan::Buffer& buffer = memory.buffers[id];
      if (buffer.home == plan::Buffer::Home::Library) bytes += buffer.bytes.evaluate(pass.sizes);
    }
    return bytes;
  };
  int64_t alive = 0;
  int64_t peak = 0;
  for (size_t step = piece_.first_step; step < piece_.end_step; ++step) {
    if (const auto* call = std::get_if<plan::LibraryCall>(&plan_.steps[step])) {
      int64_t made = 1;
      for (const auto& [index, result] : call->results) {
        if (library::find_entry(call->node.op)->planning.allocates_result) {
          made += memory.buffers[result.placement.buffer].bytes.evaluate(pass.sizes);
        }
      }
      peak = std::max(peak, alive + made);
    }
    alive += owned_by_library(memory.first_used[step]) - owned_by_library(memory.last_used[step]);
  }
  return peak;
}

// A buffer that a library call allocates counts as being at 0, and stays where the capture has it.
void Replays::describe_launches(const Pass& pass) {
  description_.clear();
  for (const Launch& launch : launches_) {
    const Geometry grid = launch.grid.evaluate(pass.sizes);
    description_.insert(description_.end(), {grid.blocks, grid.threads_x, grid.threads_y});
    evaluate_words(launch, pass, description_);
  }
}

bool Replays::try_update(Captured& captured) try {
  Ints changes;
  size_t start = 0;
  for (size_t index = 0; index < launches_.size(); ++index) {
    const Launch& launch = launches_[index];
    const auto now = std::span(description_).subspan(start, kGridWords + launch.words.size());
    if (!std::ranges::equal(now, std::span(captured.current).subspan(start, now.size()))) {
      changes.clear();
      for (size_t i = kGridWords; i < now.size(); ++i) {
        changes.push_back(now[i] - captured.original[start + i]);
      }
      captured.capture->update(index, {now[0], now[1], now[2], launch.grid.shared_bytes}, changes);
      ++counters().launches_updated;
    }
    start += now.size();
  }
  captured.current.swap(description_);
  return true;
} catch (const std::exception& error) {
  captured = {};
  may_update_ = false;
  TORCH_WARN("torch_ort: a graph will be replayed only where its sizes and addresses repeat, ",
             "since updating a replay failed: ", first_line(error));
  return false;
}

// The run has been issued by now, so whatever goes wrong here costs only speed.
std::unique_ptr<Capture> Replays::try_capture(const Pass& pass) try {
  return configuration_.driver->capture(
      [this, sizes = Ints(pass.sizes.begin(), pass.sizes.end()), addresses = pass.addresses] {
        Pass held{configuration_.memory, sizes, addresses};
        held.is_capturing = true;
        configuration_.issue_steps(plan_, kernels_, piece_, held);
      },
      library_bytes(pass));
} catch (const std::exception& error) {
  if (++failed_captures_ == kMostFailedCaptures) {
    may_capture_ = false;
    TORCH_WARN("torch_ort: a graph will run without replay, since capturing it failed: ",
               first_line(error));
  }
  return nullptr;
}

// PyTorch's caching allocator repeats addresses, and a key that comes a second time is captured.
void Replays::issue(std::shared_ptr<Shelf>& shelf, Pass& pass) {
  if (may_capture_ && !shelf) shelf = shelf_for(pass);
  if (const int64_t generation = configuration_.driver->generation();
      shelf && shelf->generation != generation) {
    *shelf = {.generation = generation};
  }
  Captured* captured = nullptr;
  if (may_capture_ && thread_replays && ++shelf->runs >= kRunsUntilHot) {
    describe_launches(pass);
    Ints key = key_of(pass);
    captured = shelf->captures.find(key);
    if (captured == nullptr) shelf->captures.insert(std::move(key), {});
  }
  if (captured != nullptr && captured->capture) {
    if (try_update(*captured)) {
      captured->capture->replay();
      pass.finished_steps = piece_.end_step;
      ++counters().graphs_replayed;
      return;
    }
    captured = nullptr;
  }
  configuration_.issue_steps(plan_, kernels_, piece_, pass);
  if (captured == nullptr) return;
  *captured = {try_capture(pass), description_, description_};
  if (captured->capture && !std::exchange(shelf->has_captured, true)) {
    ++counters().graphs_specialized;
  }
}

}  // namespace torch_ort::runtime::cuda
