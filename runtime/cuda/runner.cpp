#include "runtime/cuda/runner.h"

#include <ATen/ops/empty_strided.h>

#include <map>

#include "runtime/aten_memory.h"
#include "runtime/aten_types.h"
#include "runtime/cuda/library.h"
#include "runtime/executor.h"
#include "runtime/math_settings.h"

namespace torch_ort::runtime::cuda {
namespace {

class Runner {
 public:
  Runner(const Plan& plan, Pass pass) : plan_(plan), pass_(std::move(pass)) {}

  void launch(const Launch& launch, const Kernel& kernel) {
    parameters_.clear();
    for (const auto& [buffer, value] : launch.words) {
      parameters_.push_back(buffer ? pass_.addresses[*buffer] + value : value);
    }
    kernel.launch(launch.geometry, parameters_);
  }

  void call(const LibraryCall& call) {
    Tensors operands;
    operands.reserve(call.operands.size());
    for (const TensorView& operand : call.operands) operands.push_back(tensor(operand));
    CallState state{pass_.is_capturing};
    if (call.draw) state.draw = {pass_.scalars[call.draw->first], pass_.scalars[call.draw->second]};
    const TensorView& first = call.results.at(0);
    const at::Tensor target = is_placed(first) ? tensor(first) : at::Tensor();
    const MathSettingsGuard settings(call.node.settings);
    const Tensors results = call_library(call.node, std::move(operands), target, state);
    for (const auto& [index, view] : call.results) {
      if (!results[index].is_same(target)) keep(results[index], view);
    }
  }

  void release(BufferId buffer) { allocated_.erase(buffer); }

 private:
  bool is_placed(const TensorView& view) const {
    return plan_.buffers[view.placement.buffer].home != Buffer::Home::Library;
  }

  void keep(const at::Tensor& result, const TensorView& view) {
    if (is_placed(view)) {
      tensor(view).copy_(result);
      return;
    }
    const BufferId buffer = view.placement.buffer;
    const at::Tensor& kept = allocated_[buffer] = as_planned(result, view.placement.strides);
    pass_.addresses[buffer] = reinterpret_cast<int64_t>(kept.const_data_ptr());
  }

  at::Tensor tensor(const TensorView& view) const {
    const auto& [buffer, strides, offset] = view.placement;
    void* address = reinterpret_cast<void*>(pass_.addresses[buffer]);  // NOLINT(*-no-int-to-ptr)
    return tensor_on(borrow(address, plan_.buffers[buffer].bytes, pass_.memory),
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
  Pass pass_;
  std::vector<int64_t> parameters_;
  std::map<BufferId, at::Tensor> allocated_;
};

}  // namespace

void run_steps(const Plan& plan, const Kernels& kernels, Pass pass) {
  Runner runner(plan, std::move(pass));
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
