#include "backend/device/collectives.h"

#include <torch/library.h>

#include <algorithm>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "backend/device/device.h"
#include "backend/lazy/arguments.h"
#include "runtime/aten/memory.h"

namespace torch_ort::backend {
namespace {

using Future = c10::ivalue::Future;

bool fills_storage(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && tensor.nbytes() == tensor.storage().nbytes();
}

// The "ort" tensors of a call, each with what the backend gets for it.
class Operands {
 public:
  at::Tensor add(const at::Tensor& tensor, at::Tensor native) {
    return pairs_.emplace_back(tensor, std::move(native)).second;
  }

  c10::IValue restore(c10::IValue value) const {
    return map_tensors(std::move(value), [&](const at::Tensor& native) {
      const auto found = std::ranges::find_if(
          pairs_, [&](const auto& pair) { return pair.second.is_same(native); });
      return found == pairs_.end() ? native : found->first;
    });
  }

  void copy_back() const {
    for (const auto& [tensor, native] : pairs_) materialize(tensor, Access::Write).copy_(native);
  }

  c10::Device device() const {
    return pairs_.empty() ? c10::Device(c10::kCPU) : pairs_.front().first.device();
  }
  bool are_asynchronous() const {
    return !pairs_.empty() && tape_of(device().index()).engine().traits().is_asynchronous;
  }
  bool are_shared() const {
    return std::ranges::any_of(
        pairs_, [](const auto& pair) { return lazy_storage(pair.first).is_shared(); });
  }

  void wait_before_use(const c10::intrusive_ptr<c10d::Work>& work) const {
    for (const auto& [tensor, native] : pairs_) {
      tape_of(tensor).wait_before_use(lazy_storage(tensor), [work] { work->wait(); });
    }
  }

 private:
  std::vector<std::pair<at::Tensor, at::Tensor>> pairs_;
};

// The backend's work, with "ort" tensors as its results.
class Work final : public c10d::Work {
 public:
  Work(c10::intrusive_ptr<c10d::Work> native, Operands operands, bool is_staged)
      : c10d::Work(-1, native->retrieveOpType()),
        native_(std::move(native)),
        operands_(std::move(operands)),
        is_staged_(is_staged) {}

  bool isCompleted() override { return native_->isCompleted() && !is_staged_; }
  bool isSuccess() const override { return native_->isSuccess(); }
  std::exception_ptr exception() const override { return native_->exception(); }
  int sourceRank() const override { return native_->sourceRank(); }
  void abort() override { native_->abort(); }

  void synchronize() override {
    const NativeWork work(operands_.device());
    native_->synchronize();
  }

  std::vector<at::Tensor> result() override {
    return operands_.restore(native_->result()).toTensorVector();
  }

  bool wait(std::chrono::milliseconds timeout) override {
    const NativeWork work(operands_.device());
    const bool finished = native_->wait(timeout);
    if (std::exchange(is_staged_, false)) operands_.copy_back();
    return finished;
  }

  c10::intrusive_ptr<Future> getFuture() override {
    // A future of "ort" tensors has no CUDA events, and NCCL's is complete as soon as it is made.
    // So the tensors themselves wait, when they are next needed, and other work goes on meanwhile.
    if (operands_.are_asynchronous()) {
      if (is_staged_ || operands_.are_shared()) {
        wait(kNoTimeout);
      } else {
        const NativeWork work(operands_.device());
        operands_.wait_before_use(native_);
      }
    }
    const auto native = native_->getFuture();
    auto future = c10::make_intrusive<Future>(native->elementType());
    native->addCallback([future, operands = operands_](Future& done) {
      if (done.hasError()) return future->setError(done.exception_ptr());
      future->markCompleted(operands.restore(done.value()));
    });
    return future;
  }

 private:
  c10::intrusive_ptr<c10d::Work> native_;
  Operands operands_;
  bool is_staged_;
};

thread_local std::vector<Operands> receives_in_batch;  // those that go through a copy

c10::intrusive_ptr<c10d::Work> follow(c10::intrusive_ptr<c10d::Work> native,
                                      const Operands& operands, bool is_partial, bool is_staged) {
  // NCCL has no work for a call that is in order on the stream, nor for one of a batch.
  if (!native) {
    if (is_staged) receives_in_batch.push_back(operands);
    return native;
  }
  if (is_partial && !is_staged) native->wait();
  return c10::make_intrusive<Work>(std::move(native), operands, is_staged);
}

// A write to one part of a storage gives all of it a new buffer, so nothing may be under way in
// another part. A collective on a part is therefore waited for at once. A receive cannot be, since
// its peer may be waiting too, so it goes through a copy.
void run_collective(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::string& name = op.schema().name();
  const bool is_send = name == "c10d::send";
  const auto arguments = std::span(*stack).last(op.schema().arguments().size());
  bool is_partial = false;
  c10::Device device = c10::kCPU;
  // A flush swaps buffers, so every flush must come before the first buffer is taken.
  for (const c10::IValue& argument : arguments) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      if (!tensor.is_privateuseone()) return;
      device = tensor.device();
      materialize(tensor, Access::Write, "a collective needed its tensors");
      is_partial = is_partial || (!is_send && !fills_storage(tensor));
    });
  }
  const bool is_staged = is_partial && name.starts_with("c10d::recv");
  const NativeWork work(device);
  Operands operands;
  for (c10::IValue& argument : arguments) {
    argument = map_tensors(std::move(argument), [&](const at::Tensor& tensor) {
      if (!tensor.is_privateuseone()) return tensor;
      return operands.add(tensor, is_staged ? materialize(tensor).clone() : materialize(tensor));
    });
  }
  op.callBoxed(stack);
  for (c10::IValue& result : std::span(*stack).last(op.schema().returns().size())) {
    result = result.isCustomClass()
                 ? follow(result.toCustomClass<c10d::Work>(), operands, is_partial, is_staged)
                 : operands.restore(std::move(result));
  }
}

struct Silence : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

}  // namespace

bool has_staged_receives() { return !receives_in_batch.empty(); }

void finish_staged_receives() {
  for (const Operands& operands : std::exchange(receives_in_batch, {})) {
    const NativeWork work(operands.device());
    operands.copy_back();
  }
}

// PyTorch's own kernels would look for a backend that was made for the device.
void register_collectives() {
  static torch::Library library(torch::Library::IMPL, "c10d", c10::DispatchKey::PrivateUse1,
                                __FILE__, __LINE__);
  Silence silence;  // about replacing them
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& op : dispatcher.getRegistrationsForDispatchKey(c10::DispatchKey::PrivateUse1)) {
    if (!op.name.starts_with("c10d::")) continue;
    library.impl(c10::toString(op).c_str(),
                 torch::CppFunction::makeFromBoxedFunction<&run_collective>());
  }
}

}  // namespace torch_ort::backend
