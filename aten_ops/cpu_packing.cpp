#include "aten_ops/cpu_packing.h"

#include <ATen/Version.h>

namespace torch_ort::aten_ops {

int64_t cpu_int4_block() {
  if (at::get_cpu_capability() == "AVX512") return 64;
  return at::get_cpu_capability() == "AVX2" ? 32 : 0;
}

}  // namespace torch_ort::aten_ops
