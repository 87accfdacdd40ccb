#pragma once

// F.interpolate as one op. While it traces, PyTorch replaces its upsampling ops with formulas of
// its own, which differ from its kernels where a factor leaves an axis at its size.

#include "aten_ops/rules/resampling.h"

namespace torch_ort::aten_ops {

// The mode is "nearest", "linear" or "cubic". PyTorch's CPU kernel for the channels-last layout is
// one of those that nearest_by_sizes() describes.
inline Value resize(const Call& call, Value x, const std::string& mode, bool align_corners,
                    const Scales& scales, bool is_channels_last) {
  const int64_t axes = x.rank() - 2;
  if (mode == "linear") return resample(call, x, axes, linear(scales, align_corners));
  if (mode == "cubic") return resample(call, x, axes, cubic(scales, align_corners));
  if (is_channels_last) return resample(call, x, axes, nearest_by_sizes(scales));
  return resample(call, x, axes, axes == 2 ? nearest_in_images(call, scales) : nearest(scales));
}

}  // namespace torch_ort::aten_ops
