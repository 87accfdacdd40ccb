// Stands in for the executor in a build that did not have ONNX Runtime's headers.

#include <stdexcept>

#include "runtime/ort/executor.h"

namespace torch_ort::runtime::ort {
namespace {

[[noreturn]] void refuse(const std::string& provider) {
  throw std::runtime_error("the executor '" + provider +
                           "' needs ONNX Runtime, but torch_ort was built without its headers; set "
                           "ONNXRUNTIME_INCLUDE_DIR and build it again");
}

}  // namespace

void set_library_path(const std::string& /*path*/) {}

void add_provider_library(const std::string& /*path*/) {}

std::vector<std::string> available_providers(int /*threads*/) { return {}; }

void check_not_refused(const std::string& provider, int /*threads*/) {
  if (provider.find("ExecutionProvider") != std::string::npos) refuse(provider);
}

std::unique_ptr<Executor> make_executor(const Configuration& configuration) {
  refuse(configuration.provider);
}

}  // namespace torch_ort::runtime::ort
