#include "runtime/cpu/simd/simd.h"

namespace torch_ort::runtime::cpu::CPU_CAPABILITY {

Kernels all_kernels() {
  return {{.compute = compute,
           .compute_pair = compute_pair,
           .logistic = logistic,
           .activate = activate,
           .convert = convert,
           .spread = spread,
           .load = load_tile,
           .load_as_floats = load_as_floats,
           .refer = refer,
           .store = store_tile,
           .reduce = reducer,
           .literal = literal,
           .index = count_positions,
           .check = check,
           .draw_along = draw_along,
           .draw_at = draw_at},
          matrix_kernels(),
          code_kernels(),
          softmax_kernels(),
          winograd_kernels(),
          window_kernels(),
          cell_kernels};
}

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
