#pragma once

// Lets a rule offer a part of its work to PyTorch's kernel. The op table's `kernel` column does
// that for a whole op, but not after a check or a cast, nor for just some arguments.

#include "aten_ops/rule.h"

namespace torch_ort::aten_ops {

// Where a plan calls the kernel. Elsewhere, and in ONNX models, the rule's nodes stand for it.
enum class KernelOn : uint8_t { Cpu, Gpu, Both };

// A call of the functional op `name`, such as "aten::cumprod", with all the arguments of its
// schema, and then the seed and the offset if it has a generator. `rule` computes the same from
// those arguments, and may not check.
inline Values kernel_or_rule(const Call& call, KernelOn where, std::string_view name,
                             const std::vector<Argument>& arguments, const TensorTypes& results,
                             Rule rule) {
  const auto body = [name, rule, dtype = call.default_dtype()](
                        Builder& g, std::vector<Argument> given, TensorTypes types) {
    Call inner(g, name, std::move(given), std::move(types), dtype);
    return inner.conform(rule(inner));
  };
  if (product(results.front().shape) == 0) return body(call.builder(), arguments, results);
  return add_aten_call(call.builder(),
                       {.name = std::string(name),
                        .body = body,
                        .is_kernel_faster_on_cpu = where != KernelOn::Gpu,
                        .is_kernel_faster_on_gpu = where != KernelOn::Cpu,
                        .default_dtype = call.default_dtype()},
                       arguments, results);
}

}  // namespace torch_ort::aten_ops
