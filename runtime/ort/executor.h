#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/executor.h"

namespace torch_ort::runtime::ort {

inline constexpr const char* kCpuProvider = "CPUExecutionProvider";

// Where libonnxruntime is. Without this, the dynamic loader looks for it.
void set_library_path(const std::string& path);

std::vector<std::string> available_providers();

// An executor on host memory. The options are the provider's.
std::unique_ptr<Executor> make_executor(const std::string& provider, const Options& options,
                                        int threads);

}  // namespace torch_ort::runtime::ort
