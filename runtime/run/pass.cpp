#include "runtime/run/pass.h"

#include <ATen/ops/empty_strided.h>

#include "runtime/aten_memory.h"
#include "runtime/aten_types.h"
#include "runtime/library/library.h"
#include "runtime/math_settings.h"

namespace torch_ort::runtime::run {
namespace {

using plan::Buffer;
using plan::BufferId;
using plan::TensorView;

// The kernels that read a result were made for the strides that the planner expected of it.
at::Tensor as_planned(at::Tensor result, const graph::Ints& strides) {
  const bool aligned = reinterpret_cast<int64_t>(result.const_data_ptr()) % kBufferAlignment == 0;
  if (aligned && has_strides(result, strides)) return result;
  return at::empty_strided(result.sizes(), strides, result.options()).copy_(result);
}

}  // namespace

void Stepper::begin(size_t step) {
  if (pass_.turnover == nullptr) return;
  for (const BufferId id : memory_.first_used[step]) {
    const Buffer& buffer = memory_.buffers[id];
    if (buffer.home != Buffer::Home::Output || pass_.addresses[id] != 0) continue;
    pass_.addresses[id] = reinterpret_cast<int64_t>(pass_.turnover->allocate(buffer.place));
  }
}

void Stepper::call(const plan::LibraryCall& call) {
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

void Stepper::end(size_t step) {
  for (const BufferId id : memory_.last_used[step]) {
    const Buffer& buffer = memory_.buffers[id];
    if (buffer.home == Buffer::Home::Library) {
      allocated_.erase(id);
      pass_.addresses[id] = 0;
    }
    if (buffer.home == Buffer::Home::Input && pass_.turnover != nullptr) {
      pass_.turnover->finish_with(buffer.place);
    }
  }
}

bool Stepper::is_placed(const TensorView& view) const {
  return memory_.buffers[view.placement.buffer].home != Buffer::Home::Library;
}

void Stepper::keep(const at::Tensor& result, const TensorView& view) {
  if (is_placed(view)) {
    tensor(view).copy_(result);
    return;
  }
  const BufferId buffer = view.placement.buffer;
  const at::Tensor& kept = allocated_[buffer] =
      as_planned(result, evaluate(view.placement.strides, pass_.sizes));
  pass_.addresses[buffer] = reinterpret_cast<int64_t>(kept.const_data_ptr());
}

at::Tensor Stepper::tensor(const TensorView& view) const {
  const auto& [buffer, strides, offset] = view.placement;
  void* address = reinterpret_cast<void*>(pass_.addresses[buffer]);  // NOLINT(*-no-int-to-ptr)
  const int64_t bytes = memory_.buffers[buffer].bytes.evaluate(pass_.sizes);
  return tensor_on(borrow(address, bytes, pass_.memory),
                   c10::scalarTypeToTypeMeta(scalar_type(view.type.dtype)),
                   evaluate(view.type.shape, pass_.sizes), evaluate(strides, pass_.sizes),
                   offset.evaluate(pass_.sizes));
}

}  // namespace torch_ort::runtime::run
