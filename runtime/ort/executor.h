#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "runtime/executor.h"

namespace torch_ort::runtime::ort {

inline constexpr const char* kCpuProvider = "CPUExecutionProvider";

// Where libonnxruntime is. Without this, the dynamic loader looks for it.
void set_library_path(const std::string& path);

// Makes the providers in a plug-in available.
void add_provider_library(const std::string& path);
// This may be what starts ONNX Runtime's threads.
std::vector<std::string> available_providers(int threads);
// Throws, with the reason, if this names one of ONNX Runtime's providers that cannot be used.
void check_not_refused(const std::string& provider, int threads);

struct Configuration {
  std::string provider;
  Options options;  // the provider's
  int threads;
  std::filesystem::path profile_dir;  // where each session leaves a trace, unless it is empty
};

// An executor on host memory.
std::unique_ptr<Executor> make_executor(const Configuration& configuration);

}  // namespace torch_ort::runtime::ort
