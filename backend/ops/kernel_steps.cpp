#include "backend/ops/kernel_steps.h"

#include <ATen/Context.h>

#include <algorithm>

#include "backend/device/allocator.h"
#include "backend/device/device.h"
#include "backend/ops/dispatch.h"
#include "backend/ops/forecast.h"
#include "runtime/aten/types.h"

namespace torch_ort::backend {
namespace {

// Whether a half-precision FFT can run depends on its exact sizes.
bool has_place_in_graphs(at::ScalarType dtype) {
  if (at::isComplexType(dtype)) return dtype == at::kComplexFloat || dtype == at::kComplexDouble;
  const auto found = runtime::find_dtype(dtype);
  return found && !is_float8(*found);
}

bool is_plain(const at::Tensor& x) {
  if (x.layout() != at::kStrided || x.is_nested() || x.is_neg() || x._is_zerotensor() ||
      x.unsafeGetTensorImpl()->is_python_dispatch() || !has_place_in_graphs(x.scalar_type())) {
    return false;
  }
  if (!x.is_privateuseone()) return !x.is_complex() || x.unsafeGetTensorImpl()->is_wrapped_number();
  if (x.numel() == 0) return true;
  const size_t bytes = lazy_storage(x).bytes;
  return bytes % x.itemsize() == 0 && extent_in_bytes(x) <= bytes;
}

bool has_plain_arguments(const KernelOperator& op, aten_ops::Arguments arguments) {
  bool fits = true;
  for (size_t position = 0; position < arguments.size(); ++position) {
    const c10::IValue& argument = arguments[position];
    if (argument.isSymInt() || (argument.isUnsigned() && !argument.isInt())) return false;
    const bool is_out = op.handle.schema().arguments()[position].is_out();
    for_each_tensor(argument, [&](const at::Tensor& x) {
      fits = fits && is_plain(x) && (x.numel() != 0 || is_out) &&
             (x.is_privateuseone() || (op.is_builtin() && argument.isTensor()));
    });
  }
  return fits;
}

// A step writes new memory, so it cannot show what a kernel makes of a tensor that it writes while
// it reads another view of it, or of one with gaps.
bool writes_apart(const KernelOperator& op, aten_ops::Arguments arguments) {
  bool fits = true;
  for (const size_t written : op.written) {
    const at::Tensor& target = arguments[written].toTensor();
    if (!target.defined() || target.is_conj() || !has_distinct_elements(target)) return false;
    if (!op.takes_any_strides && !target.is_non_overlapping_and_dense()) return false;
    for (size_t position = 0; position < arguments.size(); ++position) {
      for_each_tensor(arguments[position], [&](const at::Tensor& x) {
        if (position == written || !x.is_alias_of(target)) return;
        fits = fits && op.is_pointwise && x.dtype() == target.dtype() &&
               x.sizes() == target.sizes() && x.strides() == target.strides() &&
               x.storage_offset() == target.storage_offset();
      });
    }
  }
  return fits;
}

bool can_be_recorded(const Forecast& forecast) {
  const auto is_absent = [](const ForecastResult& result) {
    return result.dtype == at::ScalarType::Undefined;
  };
  const auto has_elements = [&](const ForecastResult& result) {
    return !is_absent(result) && c10::multiply_integers(result.sizes) != 0;
  };
  return std::ranges::any_of(forecast, has_elements) &&
         std::ranges::all_of(forecast, [&](const ForecastResult& result) {
           return is_absent(result) || has_place_in_graphs(result.dtype);
         });
}

at::Tensor set_up(const ForecastResult& result, const at::Tensor* given, c10::Device device) {
  const auto& [dtype, sizes, strides] = result;
  if (given == nullptr) {
    const bool is_absent = dtype == at::ScalarType::Undefined;
    return is_absent ? new_tensor(0, {}, at::kFloat, device)
                     : new_tensor(sizes, strides, dtype, device);
  }
  if (!given->sizes().equals(sizes)) {  // an empty `out`
    const runtime::PlainDispatch plain;
    given->resize_(sizes).unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  }
  return *given;
}

}  // namespace

bool try_record_kernel(const c10::OperatorHandle& handle, torch::jit::Stack& stack,
                       c10::Device device) {
  const Engine& engine = tape_of(device.index()).engine();
  const KernelOperator* op =
      engine.traits().calls_kernels ? kernel_operator(handle, engine.memory) : nullptr;
  // A kernel that is not deterministic says so by an error or a warning, which belongs to the call.
  if (op == nullptr || (op->has_checks && at::globalContext().deterministicAlgorithms()))
    return false;
  const aten_ops::Arguments arguments = torch::jit::last(stack, op->arity);
  if (!has_plain_arguments(*op, arguments) || !writes_apart(*op, arguments)) return false;
  const std::optional<Forecast> forecast = forecast_results(*op, arguments, device);
  if (!forecast || !can_be_recorded(*forecast)) return false;

  std::vector<at::Tensor> results;
  for (const ForecastResult& result : *forecast) {
    const at::Tensor* given =
        op->written.empty() ? nullptr : &arguments[op->written[results.size()]].toTensor();
    results.push_back(set_up(result, given, device));
  }
  if (!record_call(*op, arguments, results, settings_for(*op), device.index())) return false;
  torch::jit::drop(stack, op->arity);
  for (size_t i = 0; i < results.size(); ++i) {
    const bool is_absent = (*forecast)[i].dtype == at::ScalarType::Undefined;
    stack.emplace_back(is_absent ? at::Tensor() : std::move(results[i]));
  }
  return true;
}

}  // namespace torch_ort::backend
