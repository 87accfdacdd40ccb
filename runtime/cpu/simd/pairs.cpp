// Two float32 ops in one pass over a tile. By a build flag, each is still rounded on its own, so a
// value has the same bits in every body that computes it.

#include <functional>

#include "runtime/cpu/simd/simd.h"

namespace torch_ort::runtime::cpu::CPU_CAPABILITY {
namespace {

using graph::Op;

struct SubtractFrom {
  float operator()(float a, float b) const { return b - a; }
};

template <class Inner, class Outer, bool First, bool Second, bool Third>
void map_three(const Instruction& instruction, Frame& frame) {
  const auto row = [](int64_t count, float* result, const float* x, const float* y,
                      const float* z) {
    fill_row(
        count, result, [](float a, float b, float c) { return Outer()(Inner()(a, b), c); },
        reader<float, First>(x), reader<float, Second>(y), reader<float, Third>(z));
  };
  for_each_row<float>(instruction, frame, row, Operand<float, First>(instruction, frame, 0),
                      Operand<float, Second>(instruction, frame, 1),
                      Operand<float, Third>(instruction, frame, 2));
}

template <class Inner, class Outer>
Run with_repeats(Repeated repeated) {
  return std::array<Run, 8>{
      map_three<Inner, Outer, false, false, false>, map_three<Inner, Outer, true, false, false>,
      map_three<Inner, Outer, false, true, false>,  nullptr,
      map_three<Inner, Outer, false, false, true>,  map_three<Inner, Outer, true, false, true>,
      map_three<Inner, Outer, false, true, true>,   nullptr}
      .at(repeated);
}

template <class Inner>
Run with_outer(const Pair& pair, Repeated repeated) {
  switch (pair.outer) {
    case Op::Add: return with_repeats<Inner, std::plus<>>(repeated);
    case Op::Mul: return with_repeats<Inner, std::multiplies<>>(repeated);
    case Op::Sub:
      return pair.inner_is_second ? with_repeats<Inner, SubtractFrom>(repeated)
                                  : with_repeats<Inner, std::minus<>>(repeated);
    default: return nullptr;
  }
}

}  // namespace

Run compute_pair(const Pair& pair, Repeated repeated) {
  switch (pair.inner) {
    case Op::Add: return with_outer<std::plus<>>(pair, repeated);
    case Op::Sub: return with_outer<std::minus<>>(pair, repeated);
    case Op::Mul: return with_outer<std::multiplies<>>(pair, repeated);
    default: return nullptr;
  }
}

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
