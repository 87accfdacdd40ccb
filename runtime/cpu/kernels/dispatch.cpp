#include "runtime/cpu/kernels/dispatch.h"

#include <ATen/Version.h>

namespace torch_ort::runtime::cpu {

// These are PyTorch's names for the instruction sets.
namespace DEFAULT {
Kernels all_kernels();
}
namespace AVX2 {
Kernels all_kernels();
}
namespace AVX512 {
Kernels all_kernels();
}

const Kernels& kernels() {
  static const Kernels chosen = [] {
#ifdef __x86_64__
    if (at::get_cpu_capability() == "AVX512") return AVX512::all_kernels();
    if (at::get_cpu_capability() == "AVX2") return AVX2::all_kernels();
#endif
    return DEFAULT::all_kernels();
  }();
  return chosen;
}

}  // namespace torch_ort::runtime::cpu
