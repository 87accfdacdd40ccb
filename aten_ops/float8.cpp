#include "aten_ops/float8.h"

#include <c10/util/Float8_e4m3fn.h>

namespace torch_ort::aten_ops {
namespace {

// The rules are compiled without PyTorch's headers, so they cannot ask.
[[maybe_unused]] const bool kIsSet = saturates_float8 = !c10::Float8_e4m3fn(1e9F).isnan();

}  // namespace
}  // namespace torch_ort::aten_ops
