#pragma once

#include "runtime/cpu/calls/array.h"

namespace torch_ort::runtime::cpu {

// Recurrence and RecurrenceGrad.
void recur(const graph::Node& node, Arrays arrays);
void recur_backward(const graph::Node& node, Arrays arrays);

}  // namespace torch_ort::runtime::cpu
