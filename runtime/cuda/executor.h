#pragma once

#include <memory>

#include "runtime/cuda/configuration.h"
#include "runtime/executor.h"

namespace torch_ort::runtime::cuda {

// cuda-host has these too, so that it is given the graphs that a GPU would be. The alignment is for
// vector loads.
inline constexpr Traits kTraits{.is_asynchronous = true,
                                .fuses_dropout = true,
                                .recomputes = true,
                                .tracks_sizes = true,
                                .freezes_weights = true,
                                .freezes_casts = true,
                                .runs_recurrences = true,
                                .calls_kernels = true,
                                .input_alignment = kBufferAlignment};

std::unique_ptr<Executor> make_executor(Configuration configuration);

}  // namespace torch_ort::runtime::cuda
