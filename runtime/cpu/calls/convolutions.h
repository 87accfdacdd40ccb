#pragma once

#include "runtime/cpu/calls/array.h"

namespace torch_ort::runtime::cpu {

// Conv without a bias, ConvGradInput and ConvGradWeight.
void convolve(const graph::Node& node, Arrays arrays);
void convolve_for_input(const graph::Node& node, Arrays arrays);
void convolve_for_weight(const graph::Node& node, Arrays arrays);

}  // namespace torch_ort::runtime::cpu
