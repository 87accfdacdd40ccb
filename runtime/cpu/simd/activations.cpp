// Activations in one pass over a tile, with the sum before them. No product in their formulas meets
// a sum, so they have the bits of their ops done one by one.

#include <cmath>
#include <numbers>

#include "runtime/cpu/simd/math.h"
#include "runtime/cpu/simd/simd.h"

namespace torch_ort::runtime::cpu::CPU_CAPABILITY {
namespace {

Floats clamp(Floats x, float low, float high) { return at_most(at_least(x, low), high); }

template <Activation Kind>
Floats formula(Floats x, float first, float second) {
  switch (Kind) {
    case Activation::Relu: return at_least(x, 0);
    case Activation::LeakyRelu: return x > 0 ? x : x * first;
    case Activation::Clamp: return clamp(x, first, second);
    case Activation::HardSwish: return x * (clamp(x + 3, 0, 6) / 6);
    case Activation::Silu: return x / one_plus_exp(-x);
    default: return 0.5F * x * (1 + erf(x * (std::numbers::sqrt2_v<float> / 2)));
  }
}

template <Activation Kind>
[[gnu::flatten]] void map_activation(const Instruction& instruction, Frame& frame) {
  const auto has = [&](size_t index) { return instruction.operands[index] != Instruction::kNone; };
  const auto parameter = [&](size_t index) {
    return has(index) ? *frame.operand<const float>(instruction, index).data : 0;
  };
  const float first = parameter(2);
  const float second = parameter(3);
  const auto of_sum = [=](auto... terms) { return formula<Kind>((terms + ...), first, second); };
  if (Kind == Activation::Clamp && std::isunordered(first, second)) {
    map_vectors<0>(instruction, frame, [](Floats x) { return x * NAN; });
  } else if (has(1)) {
    map_vectors<0, 1>(instruction, frame, of_sum);
  } else {
    map_vectors<0>(instruction, frame, of_sum);
  }
}

template <bool IsRepeated>
[[gnu::flatten]] void map_logistic(const Instruction& instruction, Frame& frame) {
  const auto row = [](int64_t count, float* result, const float* a, const float* b) {
    const Floats first = splat(*a);
    for_each_vector(count, [&](int64_t i, auto... lanes) {
      const Floats dividend = IsRepeated ? first : load(a + i, lanes...);
      store(result + i, dividend / one_plus_exp(-load(b + i, lanes...)), lanes...);
    });
  };
  for_each_row<float>(instruction, frame, row, Operand<float, IsRepeated>(instruction, frame, 0),
                      Operand<float>(instruction, frame, 1));
}

}  // namespace

Run logistic(Repeated repeated) {
  if (repeated > 1) return nullptr;
  return repeated == 1 ? map_logistic<true> : map_logistic<false>;
}

Run activate(Activation activation) {
  switch (activation) {
    case Activation::Relu: return map_activation<Activation::Relu>;
    case Activation::LeakyRelu: return map_activation<Activation::LeakyRelu>;
    case Activation::Clamp: return map_activation<Activation::Clamp>;
    case Activation::HardSwish: return map_activation<Activation::HardSwish>;
    case Activation::Silu: return map_activation<Activation::Silu>;
    default: return map_activation<Activation::Gelu>;
  }
}

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
