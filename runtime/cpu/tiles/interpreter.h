#pragma once

#include "runtime/cpu/kernels/step.h"
#include "runtime/plan/body.h"

namespace torch_ort::runtime::cpu {

std::unique_ptr<plan::Routine> interpret(const plan::Body& body, plan::BufferId status);

}  // namespace torch_ort::runtime::cpu
