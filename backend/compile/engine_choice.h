#pragma once

#include <string>

#include "backend/engine/engine.h"

namespace torch_ort::backend {

// The engine for a compiled graph whose tensors are on a cpu, cuda or ort device. An empty name
// requests that device's default.
Engine& choose_engine(c10::Device device, const std::string& requested);

}  // namespace torch_ort::backend
