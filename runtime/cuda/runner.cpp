#include "runtime/cuda/runner.h"

#include <ATen/ops/empty_strided.h>

#include <map>

#include "runtime/aten_memory.h"
#include "runtime/aten_types.h"
#include "runtime/executor.h"
#include "runtime/library/library.h"
#include "runtime/math_settings.h"

namespace torch_ort::runtime::cuda {
namespace {

using plan::Buffer;
using plan::BufferId;
using plan::LibraryCall;
using plan::TensorView;

class Runner {
 public:
  Runner(const KernelPlan& plan, Pass& pass) : plan_(plan), pass_(pass) {}

  void launch(const Launch& launch, const Kernel& kernel) {
    parameters_.clear();
    evaluate_words(launch, pass_, parameters_);
    kernel.launch(launch.grid.evaluate(pass_.sizes), parameters_);
  }

  void call(const LibraryCall& call) {
    const TensorView& first = call.results.at(0);
    const at::Tensor target = call.is_in_place || is_placed(first) ? tensor(first) : at::Tensor();
    library::Call made{
        call.node, {}, evaluate(first.type.shape, pass_.sizes), target, pass_.is_capturing};
    made.operands.reserve(call.operands.size());
    for (const TensorView& operand : call.operands) made.operands.push_back(tensor(operand));
    // ATen copies the operand into the result, unless they are one tensor.
    if (call.is_in_place) made.operands[0] = target;
    if (call.draw) made.draw = {pass_.scalars[call.draw->first], pass_.scalars[call.draw->second]};
    const MathSettingsGuard settings(call.node.settings);
    const library::Tensors results = library::find_entry(call.node.op)->run(made);
    for (const auto& [index, view] : call.results) {
      if (!results[index].is_same(target)) keep(results[index], view);
    }
  }

  void acquire(BufferId id) {
    const Buffer& buffer = plan_.memory.buffers[id];
    if (buffer.home != Buffer::Home::Output || pass_.addresses[id] != 0) return;
    pass_.addresses[id] = reinterpret_cast<int64_t>(pass_.turnover->allocate(buffer.place));
  }

  void release(BufferId id) {
    const Buffer& buffer = plan_.memory.buffers[id];
    if (buffer.home == Buffer::Home::Library) {
      allocated_.erase(id);
      pass_.addresses[id] = 0;
    }
    if (buffer.home == Buffer::Home::Input && pass_.turnover != nullptr) {
      pass_.turnover->finish_with(buffer.place);
    }
  }

 private:
  bool is_placed(const TensorView& view) const {
    return plan_.memory.buffers[view.placement.buffer].home != Buffer::Home::Library;
  }

  void keep(const at::Tensor& result, const TensorView& view) {
    if (is_placed(view)) {
      tensor(view).copy_(result);
      return;
    }
    const BufferId buffer = view.placement.buffer;
    const at::Tensor& kept = allocated_[buffer] =
        as_planned(result, evaluate(view.placement.strides, pass_.sizes));
    pass_.addresses[buffer] = reinterpret_cast<int64_t>(kept.const_data_ptr());
  }

  at::Tensor tensor(const TensorView& view) const {
    const auto& [buffer, strides, offset] = view.placement;
    void* address = reinterpret_cast<void*>(pass_.addresses[buffer]);  // NOLINT(*-no-int-to-ptr)
    const int64_t bytes = plan_.memory.buffers[buffer].bytes.evaluate(pass_.sizes);
    return tensor_on(borrow(address, bytes, pass_.memory),
                     c10::scalarTypeToTypeMeta(scalar_type(view.type.dtype)),
                     evaluate(view.type.shape, pass_.sizes), evaluate(strides, pass_.sizes),
                     offset.evaluate(pass_.sizes));
  }

  // The kernels that read a result were made for the strides that the planner expected of it.
  static at::Tensor as_planned(at::Tensor result, const graph::Ints& strides) {
    const bool aligned = reinterpret_cast<int64_t>(result.const_data_ptr()) % kBufferAlignment == 0;
    if (aligned && has_strides(result, strides)) return result;
    return at::empty_strided(result.sizes(), strides, result.options()).copy_(result);
  }

  const KernelPlan& plan_;
  Pass& pass_;
  std::vector<int64_t> parameters_;
  std::map<BufferId, at::Tensor> allocated_;
};

}  // namespace

void evaluate_words(const Launch& launch, const Pass& pass, std::vector<int64_t>& parameters) {
  for (const auto& [buffer, value] : launch.words) {
    parameters.push_back((buffer ? pass.addresses[*buffer] : 0) + value.evaluate(pass.sizes));
  }
}

void run_steps(const KernelPlan& plan, const Kernels& kernels, const Piece& piece, Pass& pass) {
  const bool allocates_late = pass.turnover != nullptr;
  Runner runner(plan, pass);
  auto launch = plan.launches.begin() + static_cast<std::ptrdiff_t>(piece.first_launch);
  for (size_t step = piece.first_step; step < piece.end_step; ++step) {
    if (allocates_late) {
      for (const BufferId buffer : plan.memory.first_used[step]) runner.acquire(buffer);
    }
    if (const auto* call = std::get_if<LibraryCall>(&plan.steps[step])) {
      runner.call(*call);
    } else {
      runner.launch(*launch, *kernels[launch->kernel]);
      ++launch;
    }
    for (const BufferId buffer : plan.memory.last_used[step]) runner.release(buffer);
  }
}

}  // namespace torch_ort::runtime::cuda
