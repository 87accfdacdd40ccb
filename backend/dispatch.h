#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <string>

#include "aten_ops/operator.h"

namespace torch_ort::backend {

// Calls `action` on each defined tensor in an argument, which may be a list.
template <class Action>
void for_each_tensor(const c10::IValue& argument, const Action& action) {
  if (argument.isTensor()) {
    if (argument.toTensor().defined()) action(argument.toTensor());
  } else if (argument.isList()) {
    for (const c10::IValue& item : argument.toListRef()) for_each_tensor(item, action);
  }
}

// Applies `convert` to each defined tensor in a value, which may be a list.
template <class Convert>
c10::IValue map_tensors(c10::IValue value, const Convert& convert) {
  if (value.isTensor() && value.toTensor().defined()) return convert(std::move(value).toTensor());
  if (!value.isList() || value.isIntList()) return value;
  c10::impl::GenericList list = std::move(value).toList();
  if (list.use_count() > 1) list = list.copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.extract(i), convert));
  return list;
}

// The batch norm ops update their running statistics without saying so in their schemas.
inline bool is_written(const c10::Argument& argument) {
  if (argument.alias_info() != nullptr) return argument.alias_info()->isWrite();
  return argument.name() == "running_mean" || argument.name() == "running_var";
}

// Whether the op table's `when` column, and the graph's dtypes, allow these arguments.
bool is_lowerable(const aten_ops::Operator& op, aten_ops::Arguments arguments);

// Whether no two elements of the tensor share an address, so that a graph can write it.
bool has_distinct_elements(const at::Tensor& tensor);

const aten_ops::Operator* find_operator(std::string_view name);
c10::OperatorHandle handle_of(const aten_ops::Operator& op);

// Runs PyTorch's cpu or cuda kernel on the memory of the "ort" arguments, and counts that.
void fall_back(const c10::OperatorHandle& op, torch::jit::Stack* stack);

// The device of a call. As on CUDA, 0-dim tensors that are only read and indices may be on the CPU;
// the indices are moved.
c10::Device settle_device(const c10::FunctionSchema& schema, torch::jit::Stack& stack);

}  // namespace torch_ort::backend
