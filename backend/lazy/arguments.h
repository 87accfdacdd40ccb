#pragma once

// Ops and their boxed arguments, as PyTorch's dispatcher has them.

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <string>

#include "aten_ops/operator.h"
#include "runtime/aten/operators.h"

namespace torch_ort::backend {

inline const aten_ops::Operator* find_operator(std::string_view name) {
  const auto table = aten_ops::operators();
  const auto found =
      std::find_if(table.begin(), table.end(), [&](const auto& op) { return op.name == name; });
  return found == table.end() ? nullptr : &*found;
}

using runtime::handle_of;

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

}  // namespace torch_ort::backend
