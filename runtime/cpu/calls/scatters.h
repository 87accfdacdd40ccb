#pragma once

#include "runtime/cpu/calls/array.h"

namespace torch_ort::runtime::cpu {

// A ScatterElements that puts or adds float32 or int64. Its indices are known to be in range, and
// where one index serves a whole row, the row is moved at once.
bool is_plain_scatter(const graph::Node& node);
void scatter(const graph::Node& node, Arrays arrays);

}  // namespace torch_ort::runtime::cpu
