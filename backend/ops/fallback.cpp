// An op without a rule, which cannot be a step of a plan either, cuts the trace. PyTorch's own
// kernel then runs on the buffers of its tensors, with no copy.

#include <torch/library.h>

#include <map>

#include "backend/device/allocator.h"
#include "backend/device/device.h"
#include "backend/device/generator.h"
#include "backend/engine/profile.h"
#include "backend/engine/stats.h"
#include "backend/on_claim.h"
#include "backend/ops/dispatch.h"
#include "backend/ops/kernel_steps.h"
#include "backend/ops/tensor_parts.h"
#include "runtime/aten/boxed_calls.h"
#include "runtime/aten/generators.h"
#include "runtime/aten/memory.h"

namespace torch_ort::backend {
namespace {

class Fallback {
 public:
  Fallback(const c10::FunctionSchema& schema, c10::Device device)
      : schema_(schema), device_(device), memory_(tape_of(device.index()).engine().memory) {}

  torch::jit::Stack native_arguments(aten_ops::Arguments arguments, const char* reason_for_cut) {
    // A flush swaps buffers, so every flush must come before the first buffer is taken.
    for (size_t i = 0; i < arguments.size(); ++i) {
      const Access access = is_written(schema_.arguments()[i]) ? Access::Write : Access::Read;
      for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
        if (!tensor.is_privateuseone()) return;
        const auto update = [&](const at::Tensor& dense) {
          return materialize(dense, access, reason_for_cut);
        };
        has_parts(tensor) ? with_parts(tensor, update) : update(tensor);
        any_has_parts_ = any_has_parts_ || has_parts(tensor);
      });
    }
    torch::jit::Stack native;
    for (size_t i = 0; i < arguments.size(); ++i) {
      native.push_back(native_argument(schema_.arguments()[i], arguments[i]));
    }
    return native;
  }

  // The kernel may have resized or restrided what it wrote.
  void update_written() const {
    for (const auto& [tensor, alias] : written_) {
      if (tensor.is_nested()) continue;  // whose sizes are constant
      if (has_parts(tensor)) {
        set_parts(tensor, alias, [&](const at::Tensor& part) { return ort_part(part); });
        continue;
      }
      const c10::Storage& storage = tensor.storage();
      const c10::Storage& buffer = alias.storage();
      if (!buffer.is_alias_of(lazy_storage(storage).buffer()) ||
          buffer.nbytes() != storage.nbytes()) {
        storage.set_data_ptr_noswap(adopt_buffer(device_.index(), buffer).set_data_ptr({}));
        storage.set_nbytes(buffer.nbytes());
      }
      if (tensor.sizes() != alias.sizes() || tensor.strides() != alias.strides()) {
        tensor.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides(),
                                                            alias.storage_offset());
      }
      tensor._set_conj(alias.is_conj());
    }
  }

  at::Tensor ort_result(at::Tensor result) const {
    for (const auto& [tensor, alias] : written_) {
      if (alias.is_same(result)) return tensor;
    }
    if (result.device() != memory_) return result;
    if (!has_parts(result)) return adopt(std::move(result), device_.index());
    return with_parts(result, [&](const at::Tensor& part) { return adopt(part, device_.index()); });
  }

 private:
  // A tensor that is passed twice has one alias, since that is how a kernel knows an in-place call.
  at::Tensor alias_of(const at::Tensor& tensor) {
    const auto [entry, is_new] = aliases_.try_emplace(tensor.unsafeGetTensorImpl());
    if (!is_new) return entry->second;
    const auto native_part = [&](const at::Tensor& part) {
      return parts_.emplace_back(part, materialize(part)).second;
    };
    return entry->second =
               has_parts(tensor) ? with_parts(tensor, native_part) : materialize(tensor);
  }

  // Indices or values that the kernel has left in their place stay the tensors that they were.
  at::Tensor ort_part(const at::Tensor& native) const {
    for (const auto& [part, alias] : parts_) {
      const bool is_unmoved = native.is_same(alias) && native.sizes() == part.sizes() &&
                              native.storage().is_alias_of(lazy_storage(part).buffer());
      if (is_unmoved) return part;
    }
    return adopt(native, device_.index());
  }

  c10::IValue native_argument(const c10::Argument& formal, const c10::IValue& argument) {
    if (argument.isDevice() && argument.toDevice().is_privateuseone()) return memory_;
    if (runtime::is_generator(formal)) {
      const Draw draw = next_draw(argument.toOptional<at::Generator>(), device_.index());
      return runtime::library_generator(draw.seed, draw.offset, memory_);
    }
    return map_tensors(argument, [&](const at::Tensor& tensor) {
      if (!tensor.is_privateuseone()) return tensor;
      at::Tensor alias = alias_of(tensor);
      // A sparse product keeps the positions of its maxima only for operands that want gradients.
      if (any_has_parts_ && tensor.requires_grad() && !schema_.is_mutable())
        alias.set_requires_grad(true);
      if (is_written(formal)) written_.emplace_back(tensor, alias);
      return alias;
    });
  }

  const c10::FunctionSchema& schema_;
  c10::Device device_;
  c10::Device memory_;
  bool any_has_parts_ = false;
  std::map<const c10::TensorImpl*, at::Tensor> aliases_;
  std::vector<std::pair<at::Tensor, at::Tensor>> written_;  // each with its cpu or cuda alias
  std::vector<std::pair<at::Tensor, at::Tensor>> parts_;    // of tensors with parts, likewise
};

void run_kernel_now(const c10::OperatorHandle& op, torch::jit::Stack& stack, c10::Device device,
                    const char* reason_for_cut) {
  Fallback fallback(op.schema(), device);
  const NativeWork work(device);
  const size_t count = op.schema().arguments().size();
  torch::jit::Stack native =
      fallback.native_arguments(torch::jit::last(stack, count), reason_for_cut);
  try {
    profile::time_fallback(tape_of(device.index()).engine(), c10::toString(op.operator_name()),
                           native, [&] { runtime::call_boxed(op, native); });
  } catch (const std::exception& error) {
    raise_if_out_of_memory(error);
    throw;
  }
  fallback.update_written();
  torch::jit::drop(stack, count);
  for (c10::IValue& result : native) {
    stack.push_back(map_tensors(std::move(result), [&](at::Tensor tensor) {
      return fallback.ort_result(std::move(tensor));
    }));
  }
}

// No graph can hold an op that returns a bool, or sizes that depend on values. A rule would cut the
// trace too, and be slower than PyTorch's kernel, so these ops are not counted as fallbacks.
void run_on_values(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  run_kernel_now(op, *stack, settle_device(op.schema(), *stack),
                 "an op needs its operands' values");
}

IMPL_ON_CLAIM(aten, PrivateUse1, m) {
  for (const char* name :
       {"nonzero", "nonzero.out", "masked_select", "masked_select.out", "_unique2", "unique_dim",
        "unique_consecutive", "repeat_interleave.Tensor", "bincount", "equal",
        "_nested_tensor_from_mask_left_aligned"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_values>());
  }
}

void refuse_quantized(const c10::OperatorHandle& op, torch::jit::Stack* /*stack*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, op.schema().name(),
                              ": the ort device has no tensors of torch.qint8 and its kin. "
                              "Quantize the float model with torch_ort.quantize instead");
}

IMPL_ON_CLAIM(_, QuantizedPrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&refuse_quantized>());
}

IMPL_ON_CLAIM(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&fall_back>());
}

}  // namespace

void fall_back(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string name = c10::toString(op.operator_name());
  for (const c10::Argument& returned : schema.returns()) {
    TORCH_CHECK_NOT_IMPLEMENTED(returned.alias_info() == nullptr || is_written(returned), name,
                                " makes a kind of view that the ort device does not have");
  }
  const c10::Device device = settle_device(schema, *stack);
  check_fallback_allowed(name);
  if (!try_record_kernel(op, *stack, device))
    run_kernel_now(op, *stack, device, "an op fell back to PyTorch");
  count_fallback(name);
}

}  // namespace torch_ort::backend
