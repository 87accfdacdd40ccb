#pragma once

#include "runtime/ort/api.h"

namespace torch_ort::runtime::ort {

// Lets sessions on the CPU provider run the nodes that fusion.h makes.
void add_custom_ops(OrtSessionOptions& options);

}  // namespace torch_ort::runtime::ort
