#pragma once

// A trace is the ops that were recorded between two cuts, written as a list of words and a list of
// integers (plan_cache.h). These are both the key that finds a plan and all that lowering needs:
//
//   trace    = op... slot... (the number of slots)
//   op       = (address of its Operator) (default dtype) (math settings) call
//              or, for an op on lists, the same three words and (number of items) call...
//   call     = argument... (number of results) tensor...
//   argument = Tag, then what the tag's comment says
//   tensor   = slot rank size*... stride*... [offset]
//   slot     = dtype [number of elements] (whether it has a buffer) (whether it is an output)
//
// An empty tensor has -1 - dtype as its slot. A complex tensor is written as its view_as_real(),
// with kIsComplex and perhaps kIsConj added to the rank.
// What is in square brackets is among the integers. So is what has a star, unless it is structural.
// A slot is a storage that the trace touches. Python scalars are in neither list, nor are the seed
// and the offset that follow the scalars of a random op.

#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "aten_ops/operator.h"
#include "backend/engine/plan_cache.h"
#include "backend/lazy/inbox.h"
#include "backend/lazy/storage.h"

namespace torch_ort::backend {

enum class Tag : uint8_t {
  None,
  Tensor,      // tensor
  List,        // count, then that many arguments, each None or Tensor
  Integer,     // its value*
  Integers,    // count, values*
  Real,        // its bits
  Text,        // count, characters
  Number,      // dtype: a Python number, whose value is the next scalar
  HostTensor,  // dtype: a 0-dim cpu tensor, whose value is the next scalar
  Fixed,       // dtype, bits: a Python number that becomes a constant
  Complex,     // a Python number, whose parts are the next two scalars
};

inline constexpr int64_t kIsComplex = 1 << 16;
inline constexpr int64_t kIsConj = 1 << 17;

inline constexpr size_t kWordsPerSlot = 3;

// One draw's place in a generator's sequence. Each draw is a stream of random numbers of its own.
struct Draw {
  uint64_t seed;
  uint64_t offset;
};

// One call of an op, with its outputs set up.
struct OpCall {
  const aten_ops::Operator& op;
  aten_ops::Arguments arguments;
  std::span<const at::Tensor> results;
  graph::MathSettings settings;
  Draw draw{};  // if the op is random
};

// Those to note for a call that is made now. Only a library call has a use for most of them.
graph::MathSettings settings_for(const aten_ops::Operator& op);

// One op as a trace writes it, apart from any storages. A replay appends it with others.
struct StoredOp {
  // A tensor that has elements.
  struct Mention {
    uint32_t place;   // stands for its storage
    uint32_t word;    // the position of its slot in `words`
    uint32_t offset;  // the position of its offset in `integers`
    graph::DType dtype;
    bool is_result;

    bool operator==(const Mention&) const = default;
  };

  const aten_ops::Operator* op = nullptr;
  std::vector<int64_t> words;
  std::vector<int64_t> integers;
  std::vector<int64_t> scalars;  // with zeros for a draw
  std::vector<Mention> mentions;
  size_t further_items = 0;
  bool is_update = false;
};

// The storage that a place has in one replay, and the bytes by which its tensors have moved.
struct PlaceBinding {
  LazyStorage* storage = nullptr;
  int64_t shift = 0;
};

class Trace {
 public:
  struct Slot {
    c10::intrusive_ptr<LazyStorage> storage;
    graph::DType dtype;
    bool written = false;
  };

  // Returns false, and adds no op, if that would show one storage in two dtypes.
  bool append(const OpCall& call);
  bool append(const StoredOp& op, std::span<const PlaceBinding> places, Draw draw);
  // Nothing if the call shows one storage in two dtypes. It leaves the storages as they are.
  static std::optional<StoredOp> store(const OpCall& call,
                                       c10::function_ref<uint32_t(LazyStorage&)> place_of);
  // Ends the list of words, and releases the storages for the next trace. Returns whether any
  // result is still referenced, or any op has checks.
  bool close();
  void clear();
  // Notes that the last op has checks which no earlier op has made.
  void note_checks() {
    ends_.back().has_checks = true;
    ops_to_last_check_ = op_count();
  }

  // Some ops of a closed trace, in order, as a closed trace with the same slots. Its outputs are
  // the `wanted` ones among those that it writes.
  Trace part(std::span<const size_t> ops, const std::vector<bool>& wanted) const;
  // The slots of an op's arguments and results, and of its results alone.
  std::span<const int32_t> slots_of(size_t op) const;
  std::span<const int32_t> results_of(size_t op) const;

  bool has_checks(size_t op) const { return ends_[op].has_checks; }
  // Whether the op writes over contents that the program could have read.
  bool is_update(size_t op) const { return ends_[op].is_update; }
  bool has_updates() const { return has_updates_; }
  // The inbox of the thread that recorded the op.
  const std::shared_ptr<Inbox>& owner_of(size_t op) const { return owners_[ends_[op].owner]; }
  bool has_one_owner() const { return owners_.size() == 1; }

  size_t op_count() const { return ends_.size(); }
  // The same, with each item of an op on lists as one.
  size_t length() const { return ends_.size() + further_items_; }
  size_t ops_to_last_check() const { return ops_to_last_check_; }
  bool has_layers() const { return ops_to_last_layer_ != 0; }
  bool ends_with_layer() const { return has_layers() && ops_to_last_layer_ == op_count(); }
  std::vector<Slot>& slots() { return slots_; }
  const std::vector<Slot>& slots() const { return slots_; }
  const std::vector<int64_t>& words() const { return words_; }
  const std::vector<int64_t>& integers() const { return integers_; }
  const std::vector<int64_t>& scalars() const { return scalars_; }

 private:
  // The lengths of the lists after an op. `arguments` is that of `uses_` before its results.
  struct End {
    size_t words = 0;
    size_t integers = 0;
    size_t scalars = 0;
    size_t arguments = 0;
    size_t uses = 0;
    uint32_t owner = 0;  // in `owners_`
    bool has_checks = false;
    bool is_layer = false;
    bool is_update = false;
  };

  End end_before(size_t op) const { return op == 0 ? End() : ends_[op - 1]; }
  bool finish_op(bool fits, End end);
  void end_op(End end);
  int32_t slot_of(LazyStorage& storage, graph::DType dtype);
  void put_offset(const c10::TensorImpl& impl, int64_t offset);
  void put_slot(const Slot& slot, bool is_output);
  template <class T>
  [[gnu::always_inline]] void put(T word) {
    words_.push_back(static_cast<int64_t>(word));
  }
  [[gnu::always_inline]] void put_integer(int64_t integer) {
    put(is_structural(integer) ? integer : kInteger);
    if (!is_structural(integer)) integers_.push_back(integer);
  }
  bool put_arguments(const aten_ops::Operator& op, aten_ops::Arguments arguments);
  bool put_call(const OpCall& call);
  bool put_items(const OpCall& call, const aten_ops::Operator& row);
  bool put_argument(const c10::IValue& argument, const aten_ops::Parameter& parameter);
  bool put_list(c10::ArrayRef<c10::IValue> items, const aten_ops::Parameter& parameter);
  bool put_tensor(const at::Tensor& tensor);
  bool put_slot_of(const c10::TensorImpl& impl, graph::DType dtype);
  bool put_complex_tensor(const at::Tensor& tensor);
  void put_number(Tag tag, graph::DType dtype, const at::Scalar& number);
  void put_complex_number(c10::complex<double> number);

  std::vector<int64_t> words_;
  std::vector<int64_t> integers_;
  std::vector<int64_t> scalars_;
  std::vector<Slot> slots_;
  std::vector<int32_t> uses_;  // the slot of each tensor
  std::vector<End> ends_;
  std::vector<std::shared_ptr<Inbox>> owners_;  // one more each time the thread changes
  // Only in store(), where each tensor gets a slot of its own.
  std::vector<StoredOp::Mention>* mentions_ = nullptr;
  bool has_updates_ = false;
  size_t further_items_ = 0;
  size_t ops_to_last_check_ = 0;
  size_t ops_to_last_layer_ = 0;
};

// Whether a trace can describe this tensor, as an argument or a result of the op.
bool is_traceable(const aten_ops::Operator& op, const at::Tensor& tensor);

// Each slot that is both an input and an output is offered as a donation.
Lowered lower_trace(std::span<const int64_t> words, std::span<const graph::Dim> integers);

}  // namespace torch_ort::backend
