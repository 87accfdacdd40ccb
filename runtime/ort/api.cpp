#include "runtime/ort/api.h"

#include <fmt/format.h>

#include <stdexcept>
#include <string>

#include "runtime/ort/executor.h"
#include "runtime/support/shared_library.h"

namespace torch_ort::runtime::ort {
namespace {

std::string& library_path() {
  static std::string path = "libonnxruntime.so.1";
  return path;
}

const OrtApi& load_api() {
  // Never unloaded: its threads run until the process ends.
  static const auto* library = new SharedLibrary(library_path(), "ONNX Runtime cannot be loaded");
  const OrtApiBase& base = *library->function<const OrtApiBase*()>("OrtGetApiBase")();
  const OrtApi* loaded = base.GetApi(kApiVersion);
  if (loaded == nullptr) {
    throw std::runtime_error(fmt::format("torch_ort needs ONNX Runtime 1.{} or newer, but {} is {}",
                                         kApiVersion, library_path(), base.GetVersionString()));
  }
  return *loaded;
}

}  // namespace

void set_library_path(const std::string& path) { library_path() = path; }

const OrtApi& api() {
  static const OrtApi& instance = load_api();
  return instance;
}

const OrtMemoryInfo& cpu_memory() {
  static const OrtMemoryInfo* instance = [] {
    OrtMemoryInfo* memory = nullptr;
    check(api().CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &memory));
    return memory;
  }();
  return *instance;
}

void check(OrtStatus* status) {
  if (status == nullptr) return;
  const Owned<OrtStatus> owned(status);
  throw std::runtime_error(fmt::format("ONNX Runtime failed: {}", api().GetErrorMessage(status)));
}

}  // namespace torch_ort::runtime::ort
