#include "backend/lazy/trace.h"

#include <ATen/Context.h>
#include <ATen/ops/_local_scalar_dense_native.h>

#include <algorithm>
#include <bit>
#include <map>

#include "backend/lazy/late_operator.h"
#include "runtime/aten/math_settings.h"
#include "runtime/aten/types.h"

namespace torch_ort::backend {

using graph::DType;
using runtime::dtype_of;

namespace {

bool is_held_by_python(const at::TensorBase& x) {
  return x.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj() != nullptr;
}

// False for a new result, and for the temporary of a composite op, such as the zeros that one_hot
// scatters into. That must fail with its op, and not pass for the result.
bool is_visible(const at::Tensor& result) {
  if (result.numel() == 0) return false;
  if (is_held_by_python(result) || lazy_storage(result).buffer()) return true;
  if (result.storage().use_count() == 1) return false;
  // A view that was made in inference mode does not know its base.
  return !result.is_view() || is_held_by_python(result._base());
}

}  // namespace

bool is_traceable(const aten_ops::Operator& op, const at::Tensor& tensor) {
  const auto dtype = runtime::find_dtype(tensor.scalar_type());
  if (!dtype || (is_float8(*dtype) && !op.takes_float8) || tensor.is_neg()) return false;
  if (tensor.layout() != at::kStrided || tensor._is_zerotensor()) return false;
  if (!tensor.is_privateuseone() || tensor.numel() == 0) return true;
  const size_t bytes = lazy_storage(tensor).bytes;
  return (bytes & (tensor.itemsize() - 1)) == 0 && extent_in_bytes(tensor) <= bytes;
}

graph::MathSettings settings_for(const aten_ops::Operator& op) {
  if (op.is_pointwise && !at::globalContext().deterministicAlgorithms())
    return graph::kSettingsAtRun;
  return runtime::current_math_settings();
}

bool Trace::put_arguments(const aten_ops::Operator& op, aten_ops::Arguments arguments) {
  return std::ranges::all_of(op.parameters, [&](const aten_ops::Parameter& parameter) {
    return put_argument(arguments[parameter.position], parameter);
  });
}

bool Trace::put_call(const OpCall& call) {
  if (!put_arguments(call.op, call.arguments)) return false;
  if (call.op.is_random) {
    scalars_.insert(scalars_.end(),
                    {static_cast<int64_t>(call.draw.seed), static_cast<int64_t>(call.draw.offset)});
  }
  put(call.results.size());
  return std::ranges::all_of(call.results, [&](const at::Tensor& x) { return put_tensor(x); });
}

// Each item is lowered after the one before, which matters if they share memory.
bool Trace::put_items(const OpCall& call, const aten_ops::Operator& row) {
  put(call.results.size());
  std::vector<int32_t> results;
  for (size_t item = 0; item < call.results.size(); ++item) {
    if (!put_arguments(row, call.arguments.slice(item * row.arity, row.arity))) return false;
    put(1);
    if (!put_tensor(call.results[item])) return false;
    results.push_back(uses_.back());
    uses_.pop_back();  // an op's results come after all its arguments
  }
  uses_.insert(uses_.end(), results.begin(), results.end());
  further_items_ += call.results.size() - 1;
  return true;
}

bool Trace::append(const OpCall& call) {
  const auto& [op, arguments, results, settings, draw] = call;
  put(reinterpret_cast<intptr_t>(&op));
  put(dtype_of(c10::get_default_dtype_as_scalartype()));
  put(settings);
  const aten_ops::Operator* row = row_of_items(op);
  const bool fits = row != nullptr ? put_items(call, *row) : put_call(call);
  const auto has_slot = [](const at::Tensor& result) { return result.numel() != 0; };
  return finish_op(fits, {.arguments = uses_.size() - std::ranges::count_if(results, has_slot),
                          .is_layer = op.is_layer,
                          .is_update = std::ranges::any_of(results, is_visible)});
}

bool Trace::append(const StoredOp& op, std::span<const PlaceBinding> places, Draw draw) {
  const End start = end_before(op_count());
  words_.insert(words_.end(), op.words.begin(), op.words.end());
  integers_.insert(integers_.end(), op.integers.begin(), op.integers.end());
  scalars_.insert(scalars_.end(), op.scalars.begin(), op.scalars.end());
  if (op.op->is_random) {
    scalars_.end()[-2] = static_cast<int64_t>(draw.seed);
    scalars_.end()[-1] = static_cast<int64_t>(draw.offset);
  }
  bool fits = true;
  for (const StoredOp::Mention& mention : op.mentions) {
    const auto& [storage, shift] = places[mention.place];
    const int32_t slot = slot_of(*storage, mention.dtype);
    fits = fits && slots_[slot].dtype == mention.dtype;
    words_[start.words + mention.word] = slot;
    if (shift != 0) {
      integers_[start.integers + mention.offset] += shift / graph::info(mention.dtype).bytes;
    }
    if (!mention.is_result) uses_.push_back(slot);
  }
  End end{.arguments = uses_.size(), .is_layer = op.op->is_layer, .is_update = op.is_update};
  for (const StoredOp::Mention& mention : op.mentions) {
    if (!mention.is_result) continue;
    const LazyStorage& storage = *places[mention.place].storage;
    uses_.push_back(storage.slot);
    end.is_update = end.is_update || storage.buffer();
  }
  if (fits) further_items_ += op.further_items;
  return finish_op(fits, end);
}

std::optional<StoredOp> Trace::store(const OpCall& call,
                                     c10::function_ref<uint32_t(LazyStorage&)> place_of) {
  StoredOp stored{&call.op};
  Trace trace;
  trace.mentions_ = &stored.mentions;
  trace.append({call.op, call.arguments, call.results, call.settings});
  for (const int32_t slot : trace.results_of(0)) stored.mentions[slot].is_result = true;
  std::map<uint32_t, DType> dtypes;
  for (StoredOp::Mention& mention : stored.mentions) {
    mention.place = place_of(*trace.slots_[mention.place].storage);
    if (dtypes.emplace(mention.place, mention.dtype).first->second != mention.dtype) {
      return std::nullopt;
    }
  }
  stored.words = trace.words_;
  stored.integers = trace.integers_;
  stored.scalars = trace.scalars_;
  stored.further_items = trace.further_items_;
  stored.is_update = trace.has_updates_;
  return stored;
}

// Takes the op back unless it `fits`.
bool Trace::finish_op(bool fits, End end) {
  if (!fits) {
    const End start = end_before(op_count());
    words_.resize(start.words);
    integers_.resize(start.integers);
    scalars_.resize(start.scalars);
    uses_.resize(start.uses);
    return false;
  }
  const std::shared_ptr<Inbox>& owner = Inbox::of_this_thread();
  if (owners_.empty() || owners_.back() != owner) owners_.push_back(owner);
  end.owner = static_cast<uint32_t>(owners_.size() - 1);
  end_op(end);
  return true;
}

void Trace::end_op(End end) {
  for (const int32_t slot : std::span(uses_).subspan(end.arguments)) slots_[slot].written = true;
  end.words = words_.size();
  end.integers = integers_.size();
  end.scalars = scalars_.size();
  end.uses = uses_.size();
  ends_.push_back(end);
  if (end.has_checks) ops_to_last_check_ = op_count();
  if (end.is_layer) ops_to_last_layer_ = op_count();
  has_updates_ = has_updates_ || end.is_update;
}

bool Trace::put_argument(const c10::IValue& argument, const aten_ops::Parameter& parameter) {
  if (argument.isNone() || (argument.isTensor() && !argument.toTensor().defined())) {
    put(Tag::None);
  } else if (argument.isTensor()) {
    const at::Tensor& tensor = argument.toTensor();
    if (tensor.is_privateuseone()) {
      put(Tag::Tensor);
      return put_tensor(tensor);
    }
    const Tag tag =
        tensor.unsafeGetTensorImpl()->is_wrapped_number() ? Tag::Number : Tag::HostTensor;
    const at::Scalar number = at::native::_local_scalar_dense_cpu(tensor);
    number.isComplex() ? put_complex_number(number.toComplexDouble())
                       : put_number(tag, dtype_of(tensor.scalar_type()), number);
  } else if (argument.isList()) {
    return put_list(argument.toListRef(), parameter);
  } else if (argument.isComplexDouble()) {
    put_complex_number(argument.toComplexDouble());
  } else if (parameter.lifted) {
    const at::Scalar number = argument.toScalar();
    const Tag tag = parameter.is_fixed(number.toDouble()) ? Tag::Fixed : Tag::Number;
    put_number(tag, dtype_of(number.type()), number);
  } else if (argument.isDouble()) {
    put(Tag::Real);
    put(std::bit_cast<int64_t>(argument.toDouble()));
  } else if (argument.isString()) {
    const std::string_view text = argument.toStringView();
    put(Tag::Text);
    put(text.size());
    words_.insert(words_.end(), text.begin(), text.end());
  } else {
    put(Tag::Integer);
    put_integer(argument.toScalar().toLong());
  }
  return true;
}

bool Trace::put_list(c10::ArrayRef<c10::IValue> items, const aten_ops::Parameter& parameter) {
  put(parameter.lifted ? Tag::List : Tag::Integers);
  put(items.size());
  if (parameter.lifted) {
    return std::all_of(items.begin(), items.end(),
                       [&](const c10::IValue& item) { return put_argument(item, parameter); });
  }
  for (const c10::IValue& item : items) put_integer(item.toScalar().toLong());
  return true;
}

inline int32_t Trace::slot_of(LazyStorage& storage, DType dtype) {
  if (storage.slot == LazyStorage::kNoSlot) {
    storage.slot = static_cast<int32_t>(slots_.size());
    slots_.push_back({c10::intrusive_ptr<LazyStorage>::reclaim_copy(&storage), dtype});
  }
  return storage.slot;
}

inline void Trace::put_offset(const c10::TensorImpl& impl, int64_t offset) {
  if (mentions_ != nullptr && impl.numel() != 0) mentions_->back().offset = integers_.size();
  integers_.push_back(offset);
}

inline bool Trace::put_slot_of(const c10::TensorImpl& impl, DType dtype) {
  if (impl.numel() == 0) {
    put(-1 - static_cast<int64_t>(dtype));
    return true;
  }
  LazyStorage& storage = lazy_storage(impl.storage());
  if (mentions_ != nullptr) [[unlikely]] {
    const auto own = static_cast<uint32_t>(slots_.size());
    mentions_->push_back({own, static_cast<uint32_t>(words_.size()), 0, dtype, false});
    slots_.push_back({c10::intrusive_ptr<LazyStorage>::reclaim_copy(&storage), dtype});
    put(0);
    uses_.push_back(static_cast<int32_t>(own));
    return true;
  }
  const int32_t slot = slot_of(storage, dtype);
  put(slot);
  uses_.push_back(slot);
  return slots_[slot].dtype == dtype;
}

bool Trace::put_complex_tensor(const at::Tensor& tensor) {
  const DType part = dtype_of(c10::toRealValueType(tensor.scalar_type()));
  if (!put_slot_of(*tensor.unsafeGetTensorImpl(), part)) return false;
  put(tensor.dim() + 1 + kIsComplex + (tensor.is_conj() ? kIsConj : 0));
  for (const int64_t size : tensor.sizes()) put_integer(size);
  put_integer(2);
  for (const int64_t stride : tensor.strides()) put_integer(2 * stride);
  put_integer(1);
  put_offset(*tensor.unsafeGetTensorImpl(), 2 * tensor.storage_offset());
  return true;
}

bool Trace::put_tensor(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const at::ScalarType type = impl.dtype().toScalarType();
  if (c10::isComplexType(type)) return put_complex_tensor(tensor);
  if (!put_slot_of(impl, dtype_of(type))) return false;
  const c10::IntArrayRef sizes = impl.sizes();
  put(sizes.size());
  for (const int64_t size : sizes) put_integer(size);
  for (const int64_t stride : impl.strides()) put_integer(stride);
  put_offset(impl, impl.storage_offset());
  return true;
}

void Trace::put_number(Tag tag, DType dtype, const at::Scalar& number) {
  put(tag);
  put(dtype);
  const int64_t bits =
      graph::is_floating(dtype) ? std::bit_cast<int64_t>(number.toDouble()) : number.toLong();
  (tag == Tag::Fixed ? words_ : scalars_).push_back(bits);
}

void Trace::put_complex_number(c10::complex<double> number) {
  put(Tag::Complex);
  scalars_.insert(scalars_.end(),
                  {std::bit_cast<int64_t>(number.real()), std::bit_cast<int64_t>(number.imag())});
}

void Trace::put_slot(const Slot& slot, bool is_output) {
  put(slot.dtype);
  integers_.push_back(static_cast<int64_t>(slot.storage->bytes / graph::info(slot.dtype).bytes));
  put(!slot.storage->is_blank());
  put(is_output);
}

bool Trace::close() {
  bool any_output = false;
  for (const Slot& slot : slots_) {
    const bool is_output = slot.storage->referenced && (slot.written || slot.storage->is_blank());
    put_slot(slot, is_output);
    any_output = any_output || is_output;
    slot.storage->slot = LazyStorage::kNoSlot;
  }
  put(slots_.size());
  return any_output || ops_to_last_check_ != 0;
}

void Trace::clear() {
  words_.clear();
  integers_.clear();
  scalars_.clear();
  slots_.clear();
  uses_.clear();
  ends_.clear();
  owners_.clear();
  has_updates_ = false;
  further_items_ = ops_to_last_check_ = ops_to_last_layer_ = 0;
}

Trace Trace::part(std::span<const size_t> ops, const std::vector<bool>& wanted) const {
  const auto copy = [](auto& to, const auto& from, size_t begin, size_t end) {
    const auto range = std::span(from).subspan(begin, end - begin);
    to.insert(to.end(), range.begin(), range.end());
  };
  Trace part;
  part.owners_ = owners_;
  for (const Slot& slot : slots_) part.slots_.push_back({slot.storage, slot.dtype});
  for (const size_t op : ops) {
    const End start = end_before(op);
    copy(part.words_, words_, start.words, ends_[op].words);
    copy(part.integers_, integers_, start.integers, ends_[op].integers);
    copy(part.scalars_, scalars_, start.scalars, ends_[op].scalars);
    End end = ends_[op];
    end.arguments = part.uses_.size() + end.arguments - start.uses;
    copy(part.uses_, uses_, start.uses, end.uses);
    part.end_op(end);
  }
  for (size_t i = 0; i < slots_.size(); ++i) {
    part.put_slot(slots_[i], wanted[i] && part.slots_[i].written);
  }
  part.put(slots_.size());
  return part;
}

std::span<const int32_t> Trace::slots_of(size_t op) const {
  return std::span(uses_).first(ends_[op].uses).subspan(end_before(op).uses);
}

std::span<const int32_t> Trace::results_of(size_t op) const {
  return std::span(uses_).first(ends_[op].uses).subspan(ends_[op].arguments);
}

}  // namespace torch_ort::backend
