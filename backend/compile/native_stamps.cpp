#include "backend/compile/native_stamps.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <fstream>
#include <limits>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

#include "backend/lazy/storage.h"

namespace torch_ort::backend {
namespace {

// Every call passes this key just before its kernel, and few ops have a kernel for it.
constexpr c10::DispatchKey kWatchKey = c10::DispatchKey::BackendSelect;

// The schemas of collectives and of batch norms do not declare what they write.
bool may_write(const c10::FunctionSchema& schema, const c10::Argument& argument) {
  if (argument.alias_info() != nullptr) return argument.alias_info()->isWrite();
  return argument.name().starts_with("running_") || schema.name().starts_with("c10d::");
}

// A hash of the first and last elements, and of some between them.
uint64_t sample_of(const at::Tensor& x) {
  constexpr int64_t kSteps = 16;
  if (!x.is_cpu() || x.numel() == 0) return 0;
  const auto* first = static_cast<const std::byte*>(x.const_data_ptr());
  uint64_t hash = 0;
  for (int64_t step = 0; step <= kSteps; ++step) {
    int64_t position = (x.numel() - 1) * step / kSteps;
    int64_t offset = position;
    if (!x.is_non_overlapping_and_dense()) {
      offset = 0;
      for (int64_t axis = x.dim() - 1; axis >= 0; position /= x.size(axis--)) {
        offset += position % x.size(axis) * x.stride(axis);
      }
    }
    uint64_t bits = 0;
    std::memcpy(&bits, first + offset * x.element_size(), std::min(x.itemsize(), sizeof(bits)));
    hash = (std::rotl(hash, 23) ^ bits) * 0x9e3779b97f4a7c15;
  }
  return hash;
}

// Whether another process may write it. The memory of PyTorch's own allocators can be resized.
bool is_shared(const at::Tensor& x) {
  if (x.storage().resizable()) return false;
  if (!x.is_cpu()) return true;
  const auto address = reinterpret_cast<uintptr_t>(x.const_data_ptr());
  std::ifstream mappings("/proc/self/maps");  // each line starts as "7f00-7fff rw-s"
  uintptr_t start = 0;
  uintptr_t end = 0;
  char dash = 0;
  std::string flags;
  while (mappings >> std::hex >> start >> dash >> end >> flags) {
    if (start <= address && address < end) return flags.back() == 's';
    mappings.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  return true;
}

std::atomic<bool> is_watching = false;

class Watcher {
 public:
  static Watcher& get() {
    static auto* const instance = new Watcher();
    return *instance;
  }

  uint64_t stamp_of(const c10::Storage& storage) {
    const std::lock_guard lock(mutex_);
    if (const auto found = watched_.find(storage.unsafeGetStorageImpl()); found != watched_.end()) {
      return found->second.stamp;
    }
    if (watched_.size() >= next_sweep_) {
      std::erase_if(watched_, [](const auto& entry) { return entry.second.storage.expired(); });
      next_sweep_ = 2 * watched_.size() + 64;
    }
    const uint64_t stamp = new_stamp();
    watched_.emplace(storage.unsafeGetStorageImpl(), Entry{storage.getWeakStorageImpl(), stamp});
    return stamp;
  }

  void forget(const c10::IValue& written) {
    if (written.isList()) {
      for (const c10::IValue& item : written.toListRef()) forget(item);
    } else if (written.isTensor() && written.toTensor().has_storage()) {
      const std::lock_guard lock(mutex_);
      watched_.erase(
          written.toTensor().unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
    }
  }

 private:
  struct Entry {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // which keeps its address from being reused
    uint64_t stamp;
  };

  Watcher() {
    is_watching = true;
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      if (!name.name.starts_with("aten::") && !name.name.starts_with("c10d::")) continue;
      const auto op = dispatcher.findSchema(name);
      if (!op || op->hasKernelForDispatchKey(kWatchKey)) continue;
      const auto writes = [&](const c10::Argument& each) { return may_write(op->schema(), each); };
      if (std::ranges::none_of(op->schema().arguments(), writes)) continue;
      kernels_.push_back(dispatcher.registerImpl(
          name, kWatchKey, c10::KernelFunction::makeFromBoxedFunction<&pass_on>(), std::nullopt,
          nullptr, "torch_ort watches frozen weights"));
    }
  }

  static void pass_on(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                      torch::jit::Stack* stack) {
    const std::vector<c10::Argument>& arguments = op.schema().arguments();
    auto value = stack->end() - std::ssize(arguments);
    for (const c10::Argument& argument : arguments) {
      if (may_write(op.schema(), argument)) get().forget(*value);
      ++value;
    }
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kWatchKey),
                       stack);
  }

  std::vector<c10::RegistrationHandleRAII> kernels_;
  std::mutex mutex_;
  std::unordered_map<const c10::StorageImpl*, Entry> watched_;
  size_t next_sweep_ = 0;
};

}  // namespace

void NativeStamp::note_change(const at::Tensor& tensor) {
  if (is_watching) Watcher::get().forget(tensor);
}

uint64_t NativeStamp::of(const at::Tensor& tensor) {
  const State now{Watcher::get().stamp_of(tensor.storage()),
                  tensor._version(),
                  tensor.const_data_ptr(),
                  at::DimVector(tensor.sizes()),
                  at::DimVector(tensor.strides()),
                  sample_of(tensor)};
  if (std::exchange(last_, now) != now) {
    stamp_ = new_stamp();
    is_shared_.reset();
  } else if (!is_shared_) {
    is_shared_ = is_shared(tensor);
  }
  return is_shared_.value_or(false) ? 0 : stamp_;
}

}  // namespace torch_ort::backend
