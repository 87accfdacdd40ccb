#include "runtime/graph/dtype.h"

#include <limits>

namespace torch_ort::graph {

Number highest(DType dtype) {
  if (is_floating(dtype)) return std::numeric_limits<double>::infinity();
  if (dtype == DType::Bool) return int64_t{1};
  if (dtype == DType::UInt8) return int64_t{255};
  return std::numeric_limits<int64_t>::max() >> (64 - 8 * info(dtype).bytes);
}

Number lowest(DType dtype) {
  if (is_floating(dtype)) return -std::numeric_limits<double>::infinity();
  if (dtype == DType::Bool || dtype == DType::UInt8) return int64_t{0};
  return -std::get<int64_t>(highest(dtype)) - 1;
}

}  // namespace torch_ort::graph
