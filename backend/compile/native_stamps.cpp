#include "backend/compile/native_stamps.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <atomic>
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
  const State now{Watcher::get().stamp_of(tensor.storage()), tensor._version(),
                  tensor.const_data_ptr(), at::DimVector(tensor.sizes()),
                  at::DimVector(tensor.strides())};
  if (std::exchange(last_, now) != now) stamp_ = new_stamp();
  return stamp_;
}

}  // namespace torch_ort::backend
