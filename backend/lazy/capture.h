#pragma once

#include <functional>
#include <string>
#include <unordered_map>

#include "backend/lazy/script.h"

namespace torch_ort::backend {

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

// Writes a script of what one thread does on the device, between start() and stop().
class Capture {
 public:
  enum class Mode : uint8_t {
    Call,      // the ops also run
    Graph,     // they do not
    Backward,  // they do not, and are those of one backward pass
  };

  // The tensor through which an op first used an outside storage, and its version at that time.
  struct Sighting {
    uint32_t place;
    c10::Storage storage;
    WeakTensor tensor;
    int64_t version;
  };

  struct NotedDraw {
    at::Generator generator;
    Draw draw;
  };

  Capture() : first_address_(next_address()) {}
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;
  ~Capture() { stop(); }

  // Null if it has none.
  static Capture* of_this_thread() { return current_; }
  // Tells this thread's capture, if there is one, of something that no replay could do. It raises
  // where the ops do not run. This calls into Python, so hold no lock.
  static void refuse(std::string_view reason);

  void start(Mode mode);
  void stop();
  bool runs_ops() const { return mode_ == Mode::Call; }

  // Before add(), with no lock held.
  void expect_op();
  // Returns false, and adds nothing, if a trace cannot express the call.
  bool add(Tape& tape, const OpCall& call, const CallFacts& facts, std::optional<OpSite> site);
  void note_draw(const at::Generator& generator, Draw draw);
  // `storage` has been filled from the host, and nothing else will write it.
  void note_constant(const c10::Storage& storage);
  // Whether a read of this tensor can be a guard. Otherwise the capture is refused.
  bool admits_read(const at::Tensor& tensor);
  // `values` is a cpu or cuda tensor with its contents.
  void note_read(const at::Tensor& tensor, const at::Tensor& values);

  // Gives the tensor's storage a place, if it has none yet.
  PlacedView locate(const at::Tensor& tensor);
  // The same for an argument, which is no sighting and does not count as used.
  uint32_t place_of_argument(const at::Tensor& tensor);
  std::optional<uint32_t> find_place(const LazyStorage& storage) const;

  Script script;
  std::vector<Place> places;
  std::vector<PlacedRecipe> recipes;
  std::vector<Sighting> sightings;
  std::vector<NotedDraw> draws;
  std::string refusal;  // the first, with the user's line
  // The user's line is looked up for one step only, since that takes long.
  size_t watched_step = SIZE_MAX;
  std::string watched_line;
  // In a backward pass, the results that the running node serves.
  std::function<ResultSet()> sources_of_node;

 private:
  std::pair<uint32_t, bool> add_place(const LazyStorage& storage);
  void note_recipe(uint32_t place, const LazyStorage& storage);

  static inline thread_local Capture* current_ = nullptr;
  const void* first_address_;
  Mode mode_ = Mode::Call;
  std::unordered_map<const void*, uint32_t> numbers_;  // of the places, by address
  int graph_task_ = -1;
  uint32_t last_draw_ = 0;
  bool has_written_outside_ = false;
};

// The elements of a cpu or cuda tensor, in row-major order.
std::string bytes_of_values(const at::Tensor& values);

// It is 0 for a tensor that was made in inference mode.
inline int64_t version_of(const at::Tensor& x) { return x.is_inference() ? 0 : x._version(); }

}  // namespace torch_ort::backend
