#pragma once

#include <algorithm>
#include <cmath>

#include "backend/lazy/late_operator.h"
#include "backend/lazy/trace.h"

namespace torch_ort::backend {

// A rough count of the multiply-adds that take as long as the call does.
inline double work_of(const OpCall& call) {
  constexpr double kPerElement = 32;
  constexpr double kPerSortedElement = 4096;
  const auto size_of = [](const c10::IValue& x) {
    return x.isTensor() && x.toTensor().defined() ? static_cast<double>(x.toTensor().numel()) : 0;
  };
  const double result = call.results.empty() ? 0 : static_cast<double>(call.results[0].numel());
  if (const aten_ops::Operator* row = row_of_items(call.op)) {
    double elements = 0;
    for (size_t i = 0; i < call.arguments.size(); i += row->arity)
      elements += size_of(call.arguments[i]);
    return kPerElement * elements;
  }
  if (call.op.is_pointwise) return kPerElement * result;
  double largest = 0;
  double second = 0;
  for (const c10::IValue& argument : call.arguments) {
    second = std::max(second, std::min(largest, size_of(argument)));
    largest = std::max(largest, size_of(argument));
  }
  // A product of m by k and k by n matrices has three sizes whose product is the square of mkn.
  if (call.op.is_layer) return std::sqrt(largest * second * result);
  if (call.op.is_slow) return kPerSortedElement * std::max(largest, result);
  return kPerElement * (call.op.has_checks ? result : std::max(largest, result));
}

}  // namespace torch_ort::backend
