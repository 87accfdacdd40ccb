// The elementwise ops that need a vector's worth of work even for the last few elements of a row.

#include <ATen/cpu/vec/vec.h>

#include "runtime/cpu/simd/math.h"
#include "runtime/cpu/simd/simd.h"

namespace torch_ort::runtime::cpu::CPU_CAPABILITY {
namespace {

using at::vec::Vectorized;
using graph::Op;

template <Floats (*Function)(Floats)>
[[gnu::flatten]] void map_own(const Instruction& instruction, Frame& frame) {
  map_vectors<0>(instruction, frame, [](Floats x) { return Function(x); });
}

template <class T, class Function>
void map_by_aten(const Instruction& instruction, Frame& frame) {
  const auto row = [](int64_t count, T* result, const T* x) {
    for (int64_t i = 0; i < count; i += Vectorized<T>::size()) {
      const int64_t lanes = std::min<int64_t>(Vectorized<T>::size(), count - i);
      Function()(Vectorized<T>::loadu(x + i, lanes)).store(result + i, lanes);
    }
  };
  for_each_row<T>(instruction, frame, row, Operand<T>(instruction, frame, 0));
}

template <class T, bool First, bool Second>
void raise(const Instruction& instruction, Frame& frame) {
  const auto row = [](int64_t count, T* result, const T* x, const T* y) {
    if constexpr (First && std::is_same_v<T, float>) {
      if (*x == 2) {
        return for_each_vector(count, [&](int64_t i, auto... lanes) {
          store(result + i, exp2(load(y + i, lanes...)), lanes...);
        });
      }
    }
    for (int64_t i = 0; i < count; i += Vectorized<T>::size()) {
      const int64_t lanes = std::min<int64_t>(Vectorized<T>::size(), count - i);
      const auto base = First ? Vectorized<T>(*x) : Vectorized<T>::loadu(x + i, lanes);
      const auto exponent = Second ? Vectorized<T>(*y) : Vectorized<T>::loadu(y + i, lanes);
      base.pow(exponent).store(result + i, lanes);
    }
  };
  for_each_row<T>(instruction, frame, row, Operand<T, First>(instruction, frame, 0),
                  Operand<T, Second>(instruction, frame, 1));
}

template <class T>
Run by_aten(Op op, Repeated repeated) {
  const auto unary = []<class Function>(Function) -> Run { return map_by_aten<T, Function>; };
  switch (op) {
    case Op::Exp: return unary([](Vectorized<T> x) { return x.exp(); });
    case Op::Log: return unary([](Vectorized<T> x) { return x.log(); });
    case Op::Sin: return unary([](Vectorized<T> x) { return x.sin(); });
    case Op::Cos: return unary([](Vectorized<T> x) { return x.cos(); });
    case Op::Atan: return unary([](Vectorized<T> x) { return x.atan(); });
    case Op::Tanh: return unary([](Vectorized<T> x) { return x.tanh(); });
    case Op::Erf: return unary([](Vectorized<T> x) { return x.erf(); });
    case Op::Pow:
      return std::array<Run, 3>{raise<T, false, false>, raise<T, true, false>,
                                raise<T, false, true>}
          .at(repeated);
    default: return nullptr;
  }
}

}  // namespace

Run transcendental(Op op, graph::DType dtype, Repeated repeated) {
  if (dtype == graph::DType::Float64) return by_aten<double>(op, repeated);
  switch (op) {
    case Op::Exp: return map_own<exp>;
    case Op::Tanh: return map_own<tanh>;
    case Op::Erf: return map_own<erf>;
    default: return by_aten<float>(op, repeated);
  }
}

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
