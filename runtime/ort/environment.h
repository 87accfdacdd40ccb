#pragma once

// The one environment that all sessions share. ONNX Runtime has one for each copy of its library.
// Its Python module is a copy of its own, but a C++ program may have made this one before we ask.

#include "runtime/ort/api.h"

namespace torch_ort::runtime::ort {

// The first call of either decides the number of threads.
OrtEnv& environment(int threads);
// Options with which a session uses the environment's threads and arena, if it has them.
Owned<OrtSessionOptions> session_options(int threads);

}  // namespace torch_ort::runtime::ort
