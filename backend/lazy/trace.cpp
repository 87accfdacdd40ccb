#include "backend/lazy/trace.h"

#include <ATen/Context.h>
#include <ATen/ops/_local_scalar_dense_native.h>

#include <algorithm>
#include <bit>

#include "runtime/aten_types.h"
#include "runtime/math_settings.h"

namespace torch_ort::backend {

using graph::DType;
using runtime::dtype_of;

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

bool Trace::append(const OpCall& call) {
  const auto& [op, arguments, results, settings, draw] = call;
  const size_t word_count = words_.size();
  const size_t integer_count = integers_.size();
  const size_t scalar_count = scalars_.size();
  put(&op - aten_ops::operators().data());
  put(dtype_of(c10::get_default_dtype_as_scalartype()));
  put(settings);
  bool fits = true;
  for (const aten_ops::Parameter& parameter : op.parameters) {
    fits = fits && put_argument(arguments[parameter.position], parameter);
  }
  if (op.is_random) {
    scalars_.insert(scalars_.end(),
                    {static_cast<int64_t>(draw.seed), static_cast<int64_t>(draw.offset)});
  }
  put(results.size());
  for (const at::Tensor& result : results) fits = fits && put_tensor(result);
  if (!fits) {
    words_.resize(word_count);
    integers_.resize(integer_count);
    scalars_.resize(scalar_count);
    return false;
  }
  for (const at::Tensor& result : results) {
    if (result.numel() != 0) slots_[lazy_storage(result).slot].written = true;
  }
  ++op_count_;
  if (op.is_layer) ops_to_last_layer_ = op_count_;
  return true;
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
    put_number(tag, dtype_of(tensor.scalar_type()), at::native::_local_scalar_dense_cpu(tensor));
  } else if (argument.isList()) {
    return put_list(argument.toListRef(), parameter);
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

bool Trace::put_tensor(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const DType dtype = dtype_of(impl.dtype().toScalarType());
  if (impl.numel() == 0) {
    put(-1 - static_cast<int64_t>(dtype));
  } else {
    LazyStorage& storage = lazy_storage(impl.storage());
    if (storage.slot == LazyStorage::kNoSlot) {
      storage.slot = static_cast<int32_t>(slots_.size());
      slots_.push_back({c10::intrusive_ptr<LazyStorage>::reclaim_copy(&storage), dtype});
    }
    if (slots_[storage.slot].dtype != dtype) return false;
    put(storage.slot);
  }
  const c10::IntArrayRef sizes = impl.sizes();
  put(sizes.size());
  for (const int64_t size : sizes) put_integer(size);
  for (const int64_t stride : impl.strides()) put_integer(stride);
  integers_.push_back(impl.storage_offset());
  return true;
}

void Trace::put_number(Tag tag, DType dtype, const at::Scalar& number) {
  put(tag);
  put(dtype);
  const int64_t bits =
      graph::is_floating(dtype) ? std::bit_cast<int64_t>(number.toDouble()) : number.toLong();
  (tag == Tag::Fixed ? words_ : scalars_).push_back(bits);
}

bool Trace::close() {
  bool any_output = false;
  for (const auto& [storage, dtype, written] : slots_) {
    // One whose graph failed has none, but must be an input so that the failure spreads.
    const bool has_buffer = storage->buffer() || storage->origin.verdict;
    const bool is_output = storage->referenced && (written || !has_buffer);
    put(dtype);
    integers_.push_back(static_cast<int64_t>(storage->bytes / graph::info(dtype).bytes));
    put(has_buffer);
    put(is_output);
    any_output = any_output || is_output;
    storage->slot = LazyStorage::kNoSlot;
  }
  put(slots_.size());
  return any_output;
}

void Trace::clear() {
  words_.clear();
  integers_.clear();
  scalars_.clear();
  slots_.clear();
  op_count_ = ops_to_last_layer_ = 0;
}

}  // namespace torch_ort::backend
