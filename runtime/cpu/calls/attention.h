#pragma once

#include "runtime/cpu/calls/array.h"

namespace torch_ort::runtime::cpu {

// Attention without dropout, and AttentionGrad.
void attend(const graph::Node& node, Arrays arrays);
void attend_backward(const graph::Node& node, Arrays arrays);

}  // namespace torch_ort::runtime::cpu
