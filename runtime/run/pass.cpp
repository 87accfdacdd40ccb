#include "runtime/run/pass.h"

#include <ATen/ScalarOps.h>
#include <ATen/ops/empty_strided.h>

#include <bit>
#include <numeric>
#include <utility>

#include "runtime/aten/math_settings.h"
#include "runtime/aten/memory.h"
#include "runtime/aten/types.h"
#include "runtime/counters.h"
#include "runtime/graph/aten_call.h"
#include "runtime/library/library.h"
#include "runtime/step_observer.h"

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

std::optional<size_t> output_in(const plan::Plan& plan, BufferId id) {
  const Buffer& buffer = plan.memory.buffers[id];
  if (buffer.home == Buffer::Home::Output) return buffer.place;
  for (const auto& [input, output] : plan.donations) {
    if (buffer.home == Buffer::Home::Input && std::cmp_equal(input, buffer.place)) return output;
  }
  return std::nullopt;
}

// How far the pass has come with a step's part.
Progress progress_of(const Pass& pass, size_t step, size_t part) {
  const bool is_done = std::pair(step, part) < std::pair(pass.finished_steps, pass.finished_parts);
  return is_done ? Progress::Finished : Progress::Untouched;
}

std::vector<StepWork> describe_step(const plan::Plan& plan, size_t step,
                                    std::span<const int64_t> sizes) {
  using enum StepWork::Kind;
  if (const auto* call = std::get_if<plan::LibraryCall>(&plan.steps[step])) {
    const bool has_no_rule = call->node.call && !call->node.call->body;
    return {{.kind = has_no_rule ? Fallback : Compute,
             .ops = {{call->node.origin}},
             .bytes = call->bytes.evaluate(sizes),
             .flops = call->flops.evaluate(sizes)}};
  }
  std::vector<StepWork> bodies;
  for (const plan::Part& part : std::get<plan::Parts>(plan.steps[step])) {
    StepWork& work = bodies.emplace_back();
    work.kind = part.origins.is_copy ? Copy : Compute;
    work.bytes = part.bytes.evaluate(sizes);
    work.flops = part.flops.evaluate(sizes);
    if (!part.writes.empty()) work.output = output_in(plan, part.writes.front());
    for (const auto& [index, sums] : part.origins.ops) {
      const graph::Ints terms = evaluate(sums, sizes);
      work.ops.push_back({index, std::reduce(terms.begin(), terms.end())});
    }
  }
  return bodies;
}

}  // namespace

// A fused body, and a call that works in place, get all their memory before they write.
void report_progress(const plan::Plan& plan, const Pass& pass, std::span<Progress> progress) {
  const auto note = [&](BufferId id, Progress write) {
    const auto output = output_in(plan, id);
    if (!output) return;
    Progress& all = progress[*output];
    const bool is_first = all == Progress::Untouched;
    all = is_first || write == Progress::Finished ? write : Progress::Partial;
  };
  for (size_t step = 0; step < plan.steps.size(); ++step) {
    if (const auto* parts = std::get_if<plan::Parts>(&plan.steps[step])) {
      for (size_t i = 0; i < parts->size(); ++i) {
        for (const BufferId id : (*parts)[i].writes) note(id, progress_of(pass, step, i));
      }
      continue;
    }
    const auto& call = std::get<plan::LibraryCall>(plan.steps[step]);
    const bool was_writing = step == pass.finished_steps && !call.is_in_place;
    const Progress write = was_writing ? Progress::Partial : progress_of(pass, step, 0);
    for (const auto& [index, result] : call.results) note(result.placement.buffer, write);
  }
}

void Stepper::begin(size_t step) {
  if (pass_.turnover != nullptr) allocate_outputs(step);
  if (pass_.observer == nullptr) return;
  copied_before_ = counters().copied_bytes;
  copied_results_ = 0;
  pass_.observer->begin_step(describe_step(plan_, step, pass_.sizes));
}

void Stepper::allocate_outputs(size_t step) {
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
  made.plan_sizes = pass_.sizes;
  for (const TensorView& operand : call.operands) {
    const bool wants_host = call.node.op == graph::Op::Aten && is_scalar(operand);
    made.operands.push_back(wants_host ? scalar_on_host(operand) : tensor(operand));
  }
  for (const auto& [index, view] : call.results) {
    if (call.node.op != graph::Op::Aten || !is_placed(view)) continue;
    made.placed.resize(index + 1);
    made.placed[index] = index == 0 ? target : tensor(view);
  }
  // ATen copies the operand into the result, unless they are one tensor.
  if (call.is_in_place) made.operands[0] = target;
  if (call.draw) made.draw = {pass_.scalars[call.draw->first], pass_.scalars[call.draw->second]};
  const MathSettingsGuard settings(call.node.settings);
  const library::Tensors results = library::find_entry(call.node.op)->run(made);
  for (const auto& [index, view] : call.results) {
    const bool has_place = std::cmp_less(index, made.placed.size());
    if (!results[index].is_same(has_place ? made.placed[index] : target))
      keep(results[index], view);
  }
}

void Stepper::end(size_t step) {
  pass_.finished_steps = step + 1;
  pass_.finished_parts = 0;
  if (pass_.observer != nullptr) {
    pass_.observer->end_step(counters().copied_bytes - copied_before_ + copied_results_);
  }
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

bool Stepper::is_scalar(const TensorView& view) const {
  return memory_.buffers[view.placement.buffer].home == Buffer::Home::Header &&
         view.type.shape.empty();
}

at::Tensor Stepper::scalar_on_host(const TensorView& view) const {
  const int64_t bits = pass_.scalars[memory_.buffers[view.placement.buffer].place / sizeof(bits)];
  const bool is_real = is_floating(view.type.dtype);
  return c10::scalar_to_tensor(is_real ? at::Scalar(std::bit_cast<double>(bits)) : bits);
}

void Stepper::keep(const at::Tensor& result, const TensorView& view) {
  if (is_placed(view)) {
    tensor(view).copy_(result);
    copied_results_ += static_cast<int64_t>(result.nbytes());
    return;
  }
  const BufferId buffer = view.placement.buffer;
  const at::Tensor& kept = allocated_[buffer] =
      as_planned(result, evaluate(view.placement.strides, pass_.sizes));
  if (!kept.is_same(result)) copied_results_ += static_cast<int64_t>(result.nbytes());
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
