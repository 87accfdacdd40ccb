#include "backend/lazy/call_facts.h"

#include <algorithm>
#include <cmath>

#include "backend/lazy/autograd_state.h"
#include "backend/lazy/late_operator.h"

namespace torch_ort::backend {
namespace {

double work_of(const OpCall& call) {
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

}  // namespace

CallFacts::CallFacts(const OpCall& call)
    : op(&call.op),
      work(work_of(call)),
      has_new_checks(call.op.has_checks && !is_in_built_in_derivative()),
      has_statistics(call.results.size() > 1 && call.op.rule != nullptr),
      is_differentiated(backend::is_differentiated(call)),
      is_differentiating(backend::is_differentiating()) {}

}  // namespace torch_ort::backend
