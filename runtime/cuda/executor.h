#pragma once

#include <memory>

#include "runtime/cuda/configuration.h"
#include "runtime/executor.h"

namespace torch_ort::runtime::cuda {

std::unique_ptr<Executor> make_executor(Configuration configuration);

}  // namespace torch_ort::runtime::cuda
