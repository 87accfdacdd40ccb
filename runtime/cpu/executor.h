#pragma once

// The executor that runs the planner's steps on the CPU, with nothing compiled.

#include <filesystem>
#include <memory>

#include "runtime/executor.h"

namespace torch_ort::runtime::cpu {

// It leaves a trace in `profile_dir`, unless that is empty.
std::unique_ptr<Executor> make_executor(const std::filesystem::path& profile_dir);

}  // namespace torch_ort::runtime::cpu
