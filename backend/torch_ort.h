#pragma once

// The C++ interface of the "ort" device. A libtorch program links torch_ort and calls claim().

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <string>

#define TORCH_ORT_API __attribute__((visibility("default")))

namespace torch_ort {

// Claims the name "ort" for PyTorch's PrivateUse1 device. After that, backward() on plain CUDA
// tensors fails in this process, because autograd allows one kind of accelerator.
TORCH_ORT_API void claim();

// Where libonnxruntime is. Without this, the dynamic loader looks for it.
TORCH_ORT_API void set_onnxruntime_library(const std::string& path);

// Makes the providers in one of ONNX Runtime's plug-ins available to set_device().
TORCH_ORT_API void add_provider_library(const std::string& path);

// Binds a device, before its first use, to "cuda", "cpu", "cuda-host" or a provider's name.
TORCH_ORT_API void set_device(int64_t index, const std::string& executor,
                              const std::map<std::string, std::string>& options = {});
TORCH_ORT_API std::string executor(int64_t index = 0);

// Runs what has been recorded on a device, and waits for it. Raises if an op of this thread has
// failed.
TORCH_ORT_API void synchronize(int64_t index = 0);

// A cpu or cuda tensor on the memory of an "ort" tensor, and the reverse. Each sees the other's
// writes. While both exist, every op on that memory runs at once.
TORCH_ORT_API at::Tensor to_native(const at::Tensor& tensor);
TORCH_ORT_API at::Tensor from_native(const at::Tensor& tensor, int64_t index = 0);

struct Stats {
  std::map<std::string, int64_t> counters;
  std::map<std::string, int64_t> fallbacks;  // by op name
};

TORCH_ORT_API Stats stats();
TORCH_ORT_API void reset_stats();

}  // namespace torch_ort
