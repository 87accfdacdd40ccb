#include "backend/replay/accelerator_graph.h"

#if __has_include(<ATen/core/GraphImplInterface.h>)

#include <ATen/core/GraphImplInterface.h>

#include <fstream>

#include "backend/lazy/capture.h"
#include "backend/replay/frame.h"
#include "runtime/counters.h"

namespace torch_ort::backend {
namespace {

class AcceleratorGraph final : public at::GraphImplInterface {
 public:
  void capture_begin(c10::MempoolId_t /*pool*/, at::GraphCaptureMode /*mode*/) override {
    TORCH_CHECK(!capture_, "this graph has been captured already; call reset() first");
    auto capture = std::make_unique<Capture>();
    capture->start(Capture::Mode::Graph);
    capture_ = std::move(capture);
  }

  void capture_end() override {
    TORCH_CHECK(capture_ && capture_.get() == Capture::of_this_thread(),
                "capture_end() needs a capture_begin() on the same thread");
    capture_->stop();
    for (const Capture::NotedDraw& noted : capture_->draws) generators_.push_back(noted.generator);
    for (uint32_t place = 0; place < capture_->places.size(); ++place) {
      LazyStorage* storage = storage_at(capture_->places[place].address);
      if (storage == nullptr || capture_->places[place].kind != Place::Kind::Made) continue;
      results_.emplace_back(place, c10::intrusive_ptr<LazyStorage>::reclaim_copy(storage));
    }
    find_last_uses(capture_->script, std::vector<bool>(capture_->places.size()));
  }

  void replay() override {
    TORCH_CHECK(Capture::of_this_thread() == nullptr || Capture::of_this_thread()->runs_ops(),
                "a graph cannot be replayed while one is captured");
    TORCH_CHECK(capture_, "replay() needs a captured graph");
    Capture::refuse("a graph was replayed");
    Frame frame(capture_->places);
    for (const auto& [place, storage, tensor, version] : capture_->sightings) {
      TORCH_CHECK(storage.nbytes() == capture_->places[place].bytes,
                  "a tensor that the graph uses has been resized");
      frame.bind(place, storage);
    }
    for (const auto& [place, storage] : results_) {
      if (storage->referenced) frame.lend(place, *storage);
    }
    frame.take_draws(generators_);
    frame.play(capture_->script);
    ++runtime::counters().calls_replayed;
  }

  void reset() override {
    capture_.reset();
    results_.clear();
    generators_.clear();
  }

  void debug_dump(const std::string& path) override {
    TORCH_CHECK(capture_, "debug_dump() needs a captured graph");
    std::ofstream file(path);
    for (const Script::Step& step : capture_->script.steps) file << step.op.op->name << '\n';
    TORCH_CHECK(file.flush(), "could not write ", path);
  }

  // A replay finds its plans when it runs, and they take their memory from PyTorch's allocators.
  void instantiate() override {}
  c10::MempoolId_t pool() const override { return {0, 0}; }
  void enable_debug_mode() override {}

 private:
  std::unique_ptr<Capture> capture_;
  // What the capture made, and the program still held at its end.
  std::vector<std::pair<uint32_t, c10::intrusive_ptr<LazyStorage>>> results_;
  std::vector<at::Generator> generators_;
};

}  // namespace

void register_graphs() {
  at::GraphImplRegistry()->Register(
      c10::DeviceTypeName(kOrt, /*lower_case=*/false),
      [](const at::GraphImplArgs& /*arguments*/) { return std::make_unique<AcceleratorGraph>(); });
}

}  // namespace torch_ort::backend

#else

void torch_ort::backend::register_graphs() {}

#endif
