#pragma once

// Which ops PyTorch's kernel may compute as a step of a plan, as far as an op's schema, tags and
// registrations tell. Such a step runs later than its call, under the tape's lock. So the op must
// do nothing but compute its results, and its kernel must not be written in Python.

#include <ATen/core/dispatch/Dispatcher.h>

#include "backend/lazy/late_operator.h"

namespace torch_ort::backend {

struct KernelOperator : LateOperator {
  explicit KernelOperator(c10::OperatorHandle handle)
      : LateOperator(c10::toString(handle.operator_name())), handle(std::move(handle)) {}

  bool is_builtin() const { return name.starts_with("aten::"); }

  c10::OperatorHandle handle;
  // The positions of `self` or of the out arguments, if the op returns those in place of new ones.
  std::vector<size_t> written;
  // Each size of a result is the size of some operand, and no other argument stands for a size.
  // FFTs count too, although their last axis is an exception.
  bool keeps_sizes = false;
  // PyTorch says that its results' sizes may depend on values.
  bool may_have_dynamic_sizes = false;
};

// Null if the op cannot be a step in this kind of memory. Its `has_checks` is false only if the
// kernel is known not to raise on values.
const KernelOperator* kernel_operator(const c10::OperatorHandle& handle, c10::Device memory);

}  // namespace torch_ort::backend
