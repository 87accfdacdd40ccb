#pragma once

namespace torch_ort::aten_ops {

// Whether this PyTorch's cast to float8_e4m3fn gives the largest number for one that is out of
// range, as 2.16 does, and not NaN, as 2.11 and a graph's Cast do.
inline bool saturates_float8 = false;

}  // namespace torch_ort::aten_ops
