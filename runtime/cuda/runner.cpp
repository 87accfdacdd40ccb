#include "runtime/cuda/runner.h"

#include <ATen/ops/empty_strided.h>

#include <map>

#include "runtime/aten_memory.h"
#include "runtime/aten_types.h"
#include "runtime/cuda/library.h"
#include "runtime/executor.h"

namespace torch_ort::runtime::cuda {
namespace {

class Runner {
 public:
  Runner(const Plan& plan, c10::Device memory, std::vector<int64_t> addresses)
      : plan_(plan), memory_(memory), addresses_(std::move(addresses)) {}

  void launch(const Launch& launch, const Kernel& kernel) {
    parameters_.clear();
    for (const auto& [buffer, value] : launch.words) {
      parameters_.push_back(buffer ? addresses_[*buffer] + value : value);
    }
    kernel.launch(launch.geometry, parameters_);
  }

  void call(const LibraryCall& call) {
    std::vector<at::Tensor> operands;
    operands.reserve(call.operands.size());
    for (const TensorView& operand : call.operands) operands.push_back(tensor(operand));
    const BufferId buffer = call.result.placement.buffer;
    if (plan_.buffers[buffer].home != Buffer::Home::Library) {
      const at::Tensor target = tensor(call.result);
      const at::Tensor result = call_library(call.node, operands, target);
      if (!result.is_same(target)) target.copy_(result);
      return;
    }
    const at::Tensor& kept = allocated_[buffer] =
        as_planned(call_library(call.node, operands, {}), call.result.placement.strides);
    addresses_[buffer] = reinterpret_cast<int64_t>(kept.const_data_ptr());
  }

  void release(BufferId buffer) { allocated_.erase(buffer); }

 private:
  at::Tensor tensor(const TensorView& view) const {
    const auto& [buffer, strides, offset] = view.placement;
    void* address = reinterpret_cast<void*>(addresses_[buffer]);  // NOLINT(*-no-int-to-ptr)
    return tensor_on(borrow(address, plan_.buffers[buffer].bytes, memory_),
                     c10::scalarTypeToTypeMeta(scalar_type(view.type.dtype)),
                     graph::to_ints(view.type.shape), strides, offset);
  }

  // The kernels that read a result were made for the strides that the planner expected of it.
  static at::Tensor as_planned(at::Tensor result, const graph::Ints& strides) {
    const bool aligned = reinterpret_cast<int64_t>(result.const_data_ptr()) % kBufferAlignment == 0;
    if (aligned && has_strides(result, strides)) return result;
    return at::empty_strided(result.sizes(), strides, result.options()).copy_(result);
  }

  const Plan& plan_;
  c10::Device memory_;
  std::vector<int64_t> addresses_;
  std::vector<int64_t> parameters_;
  std::map<BufferId, at::Tensor> allocated_;
};

}  // namespace

void run_steps(const Plan& plan, const Kernels& kernels, c10::Device memory,
               std::vector<int64_t> addresses) {
  Runner runner(plan, memory, std::move(addresses));
  for (const Step& step : plan.steps) {
    if (const auto* launch = std::get_if<Launch>(&step.action)) {
      runner.launch(*launch, *kernels[launch->kernel]);
    } else {
      runner.call(std::get<LibraryCall>(step.action));
    }
    for (const BufferId buffer : step.last_used) runner.release(buffer);
  }
}

}  // namespace torch_ort::runtime::cuda
