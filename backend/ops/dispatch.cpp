// The kernels of the op table: each checks a call, sets up its outputs and records it.

#include "backend/ops/dispatch.h"

#include <ATen/native/IndexingUtils.h>
#include <c10/util/strides.h>
#include <torch/library.h>

#include <algorithm>

#include "aten_ops/outputs.h"
#include "backend/device/allocator.h"
#include "backend/device/device.h"
#include "backend/device/generator.h"
#include "backend/device/gradients.h"
#include "backend/engine/profile.h"
#include "backend/on_claim.h"
#include "backend/ops/known_calls.h"
#include "backend/ops/unboxed.h"

namespace torch_ort::backend {

using aten_ops::Variant;

bool is_lowerable(const aten_ops::Operator& op, aten_ops::Arguments arguments) {
  bool traceable = true;
  for (const c10::IValue& argument : arguments) {
    const bool exceeds_int64 = argument.isUnsigned() && !argument.isInt();
    if (argument.isComplexDouble() || exceeds_int64) return false;
    for_each_tensor(argument,
                    [&](const at::Tensor& x) { traceable = traceable && is_traceable(op, x); });
  }
  return traceable && (op.covers == nullptr || op.covers(arguments));
}

bool has_distinct_elements(const at::Tensor& tensor) {
  if (tensor.is_non_overlapping_and_dense()) return true;
  c10::SmallVector<std::pair<int64_t, int64_t>, 6> axes;
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
    if (tensor.size(axis) > 1) axes.emplace_back(tensor.stride(axis), tensor.size(axis));
  }
  std::sort(axes.begin(), axes.end());
  int64_t reach = 0;
  for (const auto& [stride, size] : axes) {
    if (stride <= reach) return false;
    reach += stride * (size - 1);
  }
  return true;
}

std::pair<c10::Device, bool> survey_devices(aten_ops::Arguments arguments) {
  std::optional<c10::Device> found;
  bool mixed = false;
  for (const c10::IValue& argument : arguments) {
    if (argument.isDevice() && !found && argument.toDevice().is_privateuseone()) {
      if (argument.toDevice().has_index()) found = argument.toDevice();
    }
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      if (!found && tensor.is_privateuseone()) found = tensor.device();
      mixed = mixed || tensor.device() != found;
    });
  }
  return {found ? *found : c10::Device(kOrt, current_device()), mixed};
}

namespace {

c10::IValue upload_indices(const c10::IValue& indices, c10::Device device) {
  c10::List<std::optional<at::Tensor>> moved;
  for (std::optional<at::Tensor> index : indices.toOptionalTensorList()) {
    if (index && index->defined() && index->is_cpu()) index = index->to(device);
    moved.push_back(std::move(index));
  }
  return moved;
}

// TorchScript gives a list of indices the narrowest type that its items have.
void retype_indices(const c10::FunctionSchema& schema, torch::jit::Stack& stack) {
  const size_t count = schema.arguments().size();
  if (count < 2 || *schema.arguments()[1].type() != *c10::ListType::ofOptionalTensors()) return;
  c10::IValue& indices = torch::jit::peek(stack, 1, count);
  if (!indices.isOptionalTensorList())
    indices = at::native::toListOfOptionalTensors(indices.toListRef());
}

// Replaces each mask among the indices with the coordinates of its true elements, which means
// reading their number. Returns whether there was one.
bool expand_masks(torch::jit::Stack& stack, size_t count) {
  if (count < 2 || !torch::jit::peek(stack, 1, count).isOptionalTensorList()) return false;
  c10::IValue& indices = torch::jit::peek(stack, 1, count);
  bool has_mask = false;
  for_each_tensor(indices,
                  [&](const at::Tensor& x) { has_mask = has_mask || !aten_ops::not_bool(x); });
  const at::Tensor& self = torch::jit::peek(stack, 0, count).toTensor();
  if (!has_mask || std::ssize(indices.toListRef()) > self.dim()) return false;
  indices = at::native::toListOfOptionalTensors(
      at::native::expandTensors(self, indices.toOptionalTensorList()));
  return true;
}

std::optional<at::Generator> generator_among(aten_ops::Arguments arguments) {
  for (const c10::IValue& argument : arguments) {
    if (argument.isGenerator()) return argument.toGenerator();
  }
  return std::nullopt;
}

class RecordingKernel final : public c10::OperatorKernel {
 public:
  explicit RecordingKernel(const aten_ops::EntryPoint& entry) : entry_(entry), op_(*entry.op) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) {
    const profile::Timer timer(profile::Phase::Recording);
    const c10::FunctionSchema& schema = handle.schema();
    const graph::MathSettings settings = settings_for(op_);
    const Signature signature(entry_, torch::jit::last(*stack, schema.arguments().size()),
                              settings);
    const KnownCall* known = signature.recall();
    const bool is_recorded = known != nullptr ? record_known(schema, *stack, settings, *known)
                                              : record_new(schema, *stack, settings, &signature);
    if (!is_recorded) fall_back(handle, stack);
  }

  // For an op with one result, as unboxed.h describes.
  std::optional<at::Tensor> try_quickly(aten_ops::Arguments arguments) const {
    const profile::Timer timer(profile::Phase::Recording);
    const graph::MathSettings settings = settings_for(op_);
    const KnownCall* known = Signature(entry_, arguments, settings).recall();
    if (known == nullptr) return std::nullopt;
    at::Tensor made;
    for (const auto& [dtype, sizes, strides] : known->results) {
      made = new_tensor(sizes, strides, dtype, {kOrt, known->device});
    }
    const at::Tensor& result = made.defined() ? made : arguments[0].toTensor();
    if (!record_call(op_, arguments, {&result, 1}, settings, known->device)) return std::nullopt;
    return made;
  }

 private:
  aten_ops::Outputs::Tensors targets(aten_ops::Arguments arguments) const {
    aten_ops::Outputs::Tensors tensors;
    if (entry_.variant == Variant::InPlace) tensors.push_back(arguments[0].toTensor());
    for (const c10::IValue& out : arguments.slice(op_.arity)) tensors.push_back(out.toTensor());
    return tensors;
  }

  bool record_known(const c10::FunctionSchema& schema, torch::jit::Stack& stack,
                    graph::MathSettings settings, const KnownCall& known) const {
    const aten_ops::Arguments arguments = torch::jit::last(stack, schema.arguments().size());
    aten_ops::Outputs::Tensors results = targets(arguments);
    for (const auto& [dtype, sizes, strides] : known.results) {
      results.push_back(new_tensor(sizes, strides, dtype, {kOrt, known.device}));
    }
    if (!record_call(op_, arguments, results, settings, known.device)) return false;
    torch::jit::drop(stack, arguments.size());
    for (at::Tensor& result : results) stack.emplace_back(std::move(result));
    return true;
  }

  // Nothing for a call that leaves a result out, or that writes arguments other than `self`.
  std::optional<KnownCall> describe(const aten_ops::Outputs& outputs, size_t returned,
                                    c10::Device device) const {
    if (outputs.tensors().size() != returned || !outputs.are_all_wanted()) return std::nullopt;
    KnownCall call{device.index(), {}};
    if (entry_.variant != Variant::Functional)
      return returned == 1 ? std::optional(call) : std::nullopt;
    for (const at::Tensor& result : outputs.tensors()) {
      if (result.use_count() > 1) return std::nullopt;
      const bool is_row_major =
          result.strides() == at::IntArrayRef(c10::contiguous_strides(result.sizes()));
      call.results.push_back({result.scalar_type(), at::DimVector(result.sizes()),
                              is_row_major ? at::DimVector() : at::DimVector(result.strides())});
    }
    return call;
  }

  // Some checks of an `out` are in PyTorch's kernels, and not in their meta classes: whether it
  // overlaps an operand in part, and whether it may get fractions as integers, or numbers as bools.
  bool is_doubtful_out(aten_ops::Arguments arguments, const aten_ops::Outputs& outputs,
                       c10::Device device) const {
    if (entry_.variant != Variant::Out) return false;
    if (op_.is_pointwise) return outputs.overlap(arguments.slice(0, op_.arity), true);
    const at::Tensor& out = outputs.tensors()[0];
    aten_ops::Outputs own(Variant::Functional, {}, device, new_tensor);
    return !out.is_floating_point() && op_.infer(arguments, own) &&
           !at::canCast(own.tensors()[0].scalar_type(), out.scalar_type());
  }

  // `signature` is null if the arguments are no longer the caller's.
  bool record_new(const c10::FunctionSchema& schema, torch::jit::Stack& stack,
                  graph::MathSettings settings, const Signature* signature) const {
    retype_indices(schema, stack);
    const c10::Device device = settle_device(schema, stack);
    const aten_ops::Arguments arguments = torch::jit::last(stack, schema.arguments().size());
    if (!is_lowerable(op_, arguments)) {
      return expand_masks(stack, arguments.size()) && record_new(schema, stack, settings, nullptr);
    }

    const c10::DeviceGuard guard(device);
    aten_ops::Outputs outputs(entry_.variant, targets(arguments), device, new_tensor);
    const auto& results = outputs.tensors();
    const auto is_described = [&](const at::Tensor& x) { return is_traceable(op_, x); };
    if (!std::ranges::all_of(results, has_distinct_elements) || !op_.infer(arguments, outputs) ||
        !std::ranges::all_of(results, is_described) ||
        is_doubtful_out(arguments, outputs, device)) {
      return false;
    }
    auto known = describe(outputs, schema.returns().size(), device);
    if (known && signature != nullptr) signature->remember(std::move(*known));
    if (!record_call(op_, arguments, results, settings, device.index())) return false;

    torch::jit::drop(stack, arguments.size());
    for (size_t i = 0; i < schema.returns().size(); ++i) stack.emplace_back(outputs.release(i));
    return true;
  }

  const aten_ops::EntryPoint& entry_;
  const aten_ops::Operator& op_;
};

torch::CppFunction kernel_for(const aten_ops::EntryPoint& entry) {
  const std::string_view space = entry.op->name.substr(0, entry.op->name.find(':'));
  return unboxed_if_common(handle_of(c10::str(space, "::", entry.name)),
                           std::make_unique<RecordingKernel>(entry));
}

IMPL_ON_CLAIM(aten, PrivateUse1, m) {
  for (const aten_ops::EntryPoint& entry : aten_ops::entry_points()) {
    if (entry.schema == nullptr) m.impl(entry.name, kernel_for(entry));
  }
}

TORCH_LIBRARY_FRAGMENT(torch_ort, m) {
  for (const aten_ops::EntryPoint& entry : aten_ops::entry_points()) {
    if (entry.schema == nullptr) continue;
    m.def(entry.schema);
    m.impl(entry.name, torch::dispatch(c10::DispatchKey::PrivateUse1, kernel_for(entry)));
  }
}

}  // namespace

bool record_call(const aten_ops::Operator& op, aten_ops::Arguments arguments,
                 at::TensorList results, graph::MathSettings settings, c10::DeviceIndex device) {
  Tape& tape = tape_of(device);
  if (tape.has_open_checks() || op.has_checks || Verdict::any_has_failed()) watch_backward();
  const Draw draw = op.is_random ? next_draw(generator_among(arguments), device) : Draw{};
  return tape.record({op, arguments, {results.data(), results.size()}, settings, draw});
}

c10::Device settle_device(const c10::FunctionSchema& schema, torch::jit::Stack& stack) {
  const size_t count = schema.arguments().size();
  const auto [surveyed, mixed] = survey_devices(torch::jit::last(stack, count));
  const c10::Device device = surveyed;
  for (size_t i = 0; mixed && i < count; ++i) {
    c10::IValue& argument = torch::jit::peek(stack, i, count);
    if (argument.isOptionalTensorList()) argument = upload_indices(argument, device);
    const bool written = is_written(schema.arguments()[i]);
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      TORCH_CHECK(tensor.device() == device || (tensor.is_cpu() && tensor.dim() == 0 && !written),
                  "Expected all tensors to be on the same device, but found at least two devices, ",
                  device, " and ", tensor.device(), "!");
    });
  }
  return device;
}

}  // namespace torch_ort::backend
