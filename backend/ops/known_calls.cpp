#include "backend/ops/known_calls.h"

#include <ATen/ops/_local_scalar_dense_native.h>

#include <algorithm>
#include <bit>

#include "backend/device/device.h"

namespace torch_ort::backend {
namespace {

constexpr int kPlaceBits = 10;
constexpr size_t kMostWords = 256;

// What precedes the words of each argument.
enum Kind : uint8_t { kNone, kBool, kWhole, kReal, kDevice, kList, kTensor };

struct Memory {
  std::vector<int64_t> words;
  KnownCall call;
};

// Each signature has one place, and pushes out what was there.
Memory& memory_at(size_t place) {
  thread_local std::vector<Memory> memories(size_t{1} << kPlaceBits);
  return memories[place];
}

}  // namespace

Signature::Signature(const aten_ops::EntryPoint& entry, aten_ops::Arguments arguments,
                     graph::MathSettings settings)
    : writes_first_(entry.variant == aten_ops::Variant::InPlace) {
  if (entry.variant == aten_ops::Variant::Out) return;
  words_.append({reinterpret_cast<int64_t>(&entry), static_cast<int64_t>(settings),
                 static_cast<int64_t>(c10::get_default_dtype_as_scalartype())});
  const auto is_added = [&](const c10::IValue& argument) { return add(argument, false); };
  if (!std::ranges::all_of(arguments, is_added) || words_.size() > kMostWords) words_.clear();
}

bool Signature::add(const c10::IValue& argument, bool is_in_list) {
  if (argument.isTensor()) return add(argument.toTensor(), is_in_list);
  if (argument.isNone()) {
    words_.push_back(kNone);
  } else if (argument.isInt()) {
    words_.append({kWhole, argument.toInt()});
  } else if (argument.isBool()) {
    words_.append({kBool, int64_t{argument.toBool()}});
  } else if (argument.isDouble()) {
    words_.append({kReal, std::bit_cast<int64_t>(argument.toDouble())});
  } else if (argument.isDevice()) {
    const c10::Device device = argument.toDevice();
    words_.append({kDevice, static_cast<int64_t>(device.type()), device.index(), current_device()});
  } else if (argument.isList()) {
    const auto items = argument.toListRef();
    words_.append({kList, std::ssize(items)});
    return std::ranges::all_of(items, [&](const c10::IValue& item) { return add(item, true); });
  } else {
    return false;
  }
  return true;
}

bool Signature::add(const at::Tensor& tensor, bool is_in_list) {
  if (!tensor.defined()) return add(c10::IValue(), is_in_list);
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (!impl.has_storage() || impl.is_python_dispatch() || impl.is_nested()) return false;
  const c10::IntArrayRef sizes = impl.sizes();
  const int64_t form = kTensor | static_cast<int64_t>(impl.dtype().toScalarType()) << 8 |
                       int64_t{impl.is_wrapped_number()} << 16 |
                       int64_t{impl.requires_grad()} << 17 | std::ssize(sizes) << 24;
  words_.append({form, static_cast<int64_t>(impl.key_set().raw_repr())});
  if (!impl.is_privateuseone()) {
    // One among the indices is uploaded, which changes the call.
    return impl.is_cpu() && sizes.empty() && !is_in_list && !tensor._is_zerotensor() &&
           tensor.scalar_type() <= at::kDouble &&
           add(at::native::_local_scalar_dense_cpu(tensor), false);
  }
  if (impl.numel() == 0) return false;
  const LazyStorage& storage = lazy_storage(impl.storage());
  if (&storage == written_) return false;  // how the two overlap matters then
  if (std::exchange(writes_first_, false)) written_ = &storage;
  words_.append({storage.device, static_cast<int64_t>(storage.bytes), impl.storage_offset()});
  const c10::IntArrayRef strides = impl.strides();
  for (size_t axis = 0; axis < sizes.size(); ++axis) words_.append({sizes[axis], strides[axis]});
  return true;
}

size_t Signature::place() const {
  uint64_t hash = 0;
  for (const int64_t word : words_) hash = std::rotl(hash, 7) + word;
  return hash * 0x9E3779B97F4A7C15 >> (64 - kPlaceBits);
}

const KnownCall* Signature::recall() const {
  if (words_.empty()) return nullptr;
  const Memory& memory = memory_at(place());
  return c10::IntArrayRef(memory.words) == c10::IntArrayRef(words_) ? &memory.call : nullptr;
}

void Signature::remember(KnownCall call) const {
  if (words_.empty()) return;
  Memory& memory = memory_at(place());
  memory.words.assign(words_.begin(), words_.end());
  memory.call = std::move(call);
}

}  // namespace torch_ort::backend
