#pragma once

// Random numbers for PyTorch's own kernels.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/function_schema.h>
#include <ATen/detail/CUDAHooksInterface.h>

#include "runtime/support/library_seed.h"

namespace torch_ort::runtime {

inline bool is_generator(const c10::Argument& argument) {
  const auto* optional = argument.type()->castRaw<c10::OptionalType>();
  const c10::TypePtr& type = optional != nullptr ? optional->getElementType() : argument.type();
  return type->kind() == c10::TypeKind::GeneratorType;
}

// A cpu or cuda generator for one call, from a seed and an offset of ours.
inline at::Generator library_generator(uint64_t seed, uint64_t offset, c10::Device memory) {
  at::Generator generator = memory.is_cuda()
                                ? at::detail::getCUDAHooks().getNewGenerator(memory.index())
                                : at::detail::createCPUGenerator();
  generator.set_current_seed(library_seed(seed, offset));
  return generator;
}

}  // namespace torch_ort::runtime
