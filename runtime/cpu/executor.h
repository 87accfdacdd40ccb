#pragma once

// The executor that runs the planner's steps on the CPU, with nothing compiled.

#include <filesystem>
#include <memory>

#include "runtime/executor.h"

namespace torch_ort::runtime::cpu {

inline constexpr Traits kTraits{.recomputes = true,
                                .tracks_sizes = true,
                                .freezes_weights = true,
                                .freezes_casts = true,
                                .runs_recurrences = true,
                                .saves_gates = true,
                                .calls_kernels = true,
                                .runs_overlap = true};

// It leaves a trace in `profile_dir`, unless that is empty.
std::unique_ptr<Executor> make_executor(const std::filesystem::path& profile_dir);

}  // namespace torch_ort::runtime::cpu
