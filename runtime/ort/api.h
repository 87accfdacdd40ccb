#pragma once

// ONNX Runtime's C API, loaded at run time.

#include <onnxruntime_c_api.h>

#include <memory>

namespace torch_ort::runtime::ort {

// The oldest release that has every kernel that legalize.cpp counts on.
inline constexpr uint32_t kApiVersion = 24;

const OrtApi& api();

const OrtMemoryInfo& cpu_memory();

// Throws if a call failed.
void check(OrtStatus* status);

struct Release {
  void operator()(OrtValue* value) const { api().ReleaseValue(value); }
  void operator()(OrtSession* session) const { api().ReleaseSession(session); }
  void operator()(OrtSessionOptions* options) const { api().ReleaseSessionOptions(options); }
  void operator()(OrtThreadingOptions* options) const { api().ReleaseThreadingOptions(options); }
  void operator()(OrtTensorTypeAndShapeInfo* info) const {
    api().ReleaseTensorTypeAndShapeInfo(info);
  }
  void operator()(OrtStatus* status) const { api().ReleaseStatus(status); }
};

template <class T>
using Owned = std::unique_ptr<T, Release>;

// Calls an API function whose last parameter receives a new object.
template <class T, class Function, class... Arguments>
Owned<T> create(Function function, Arguments... arguments) {
  T* created = nullptr;
  check(function(arguments..., &created));
  return Owned<T>(created);
}

}  // namespace torch_ort::runtime::ort
