#pragma once

#include "runtime/cpu/calls/array.h"

namespace torch_ort::runtime::cpu {

// Attention without dropout, and AttentionGrad.
void attend(const graph::Node& node, Arrays arrays);
void attend_backward(const graph::Node& node, Arrays arrays);
// For a few queries, as in decoding. It packs nothing, and reads only the keys that are not masked,
// so a static cache costs what it holds.
void attend_to_visible(const graph::Node& node, Arrays arrays);

}  // namespace torch_ort::runtime::cpu
