#pragma once

#include <optional>

#include "runtime/graph/ops.h"

namespace torch_ort::graph {

// The operands of a BatchNormalization after the first, each with a number for each channel.
struct NormParameters {
  Value gain;
  Value shift;
  Value mean;
  Value variance;
};

struct ChannelAffine {
  Value scale;
  Value shift;
};

// The batch norm of `x + bias` is `x * scale + shift`. To fold it into the convolution that
// computes x, the filters are scaled, and the shift becomes their bias.
inline ChannelAffine channel_affine(const NormParameters& norm, double epsilon,
                                    std::optional<Value> bias = {}) {
  const Value scale = norm.gain / sqrt(norm.variance + epsilon);
  return {scale, (bias ? *bias - norm.mean : -norm.mean) * scale + norm.shift};
}

}  // namespace torch_ort::graph
