#pragma once

// A trace also holds ops that are no rows of the op table. Their descriptions are made while the
// program runs, and last as long as the process.

#include <string>

#include "aten_ops/operator.h"

namespace torch_ort::backend {

// It has no rule. It is a call of PyTorch's kernel (backend/ops/kernel_steps.h), or else applies a
// row to each item of some lists (backend/ops/foreach_ops.cpp).
struct LateOperator : aten_ops::Operator {
  explicit LateOperator(std::string full_name) : Operator{}, full_name(std::move(full_name)) {
    name = this->full_name;
  }
  LateOperator(const LateOperator&) = delete;
  LateOperator& operator=(const LateOperator&) = delete;
  ~LateOperator() = default;

  const std::string full_name;
  // A call then has the row's arguments for one item after another, and a result for each item.
  const Operator* row = nullptr;
  bool takes_any_strides = false;  // so a kernel's operands need not be laid out as they were
};

// Null unless the op applies a row to lists.
inline const aten_ops::Operator* row_of_items(const aten_ops::Operator& op) {
  return op.rule == nullptr ? static_cast<const LateOperator&>(op).row : nullptr;
}

}  // namespace torch_ort::backend
