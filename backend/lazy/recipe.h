#pragma once

// A language model's logits are its largest tensor by far, and its loss can do without them
// (backend/ops/head_loss.cpp). So a product with very many columns is not recorded. Its storage
// gets a recipe, and so do its casts, copies and scalings. Any other use of one of those storages
// records them all.

#include <functional>
#include <memory>
#include <vector>

#include "backend/lazy/trace.h"
#include "backend/lazy/view.h"

namespace torch_ort::backend {

// Whether a product of these sizes is worth doing by blocks, together with its loss.
bool is_large_head(int64_t rows, int64_t features, int64_t classes);

class Recipe {
 public:
  using Record = std::function<void(const OpCall&)>;

  // The first step is the product. Each other one reads whole rows of an earlier step's result.
  struct Step {
    enum class Kind : uint8_t { Product, Copy, Multiply, Divide, Tanh };

    Kind kind;
    const aten_ops::Operator* op;
    graph::MathSettings settings;
    std::vector<c10::IValue> arguments;  // with None for its source and its result
    View result;
    c10::weak_intrusive_ptr<LazyStorage> storage;
    size_t source = 0;
    std::optional<View> read;
    uint64_t sequence_number = 0;  // of its node in autograd's graph, if it has one
  };

  // Whether any recipe exists, which is all that most calls need to know.
  static bool any_exists() { return count_.load(std::memory_order_relaxed) != 0; }
  // If the call is such a product, gives its result a recipe, and records copies of its operands.
  static bool try_begin(const OpCall& call, const Record& record);
  // If the call can be a further step of an operand's recipe, adds it.
  static bool try_extend(const OpCall& call);
  // Records all the steps of the storage's recipe, if it has one, and ends that.
  static void finish(LazyStorage& storage, const Record& record);

  explicit Recipe(std::vector<Step> steps) : steps_(std::move(steps)) { ++count_; }
  Recipe(const Recipe&) = delete;
  Recipe& operator=(const Recipe&) = delete;
  ~Recipe() { --count_; }

  // The steps that lead to one of its storages, in order.
  std::vector<Step> steps_to(const LazyStorage& storage) const;
  // A new storage that has those steps as a recipe of its own.
  static c10::Storage make_again(std::vector<Step> steps, c10::DeviceIndex device);

 private:
  size_t step_of(const LazyStorage& storage) const;

  static inline std::atomic<int64_t> count_ = 0;
  std::vector<Step> steps_;
};

// Whether a view of a step's result is made of its rows.
bool has_whole_rows(const at::Tensor& x, const Recipe::Step& step);

}  // namespace torch_ort::backend
