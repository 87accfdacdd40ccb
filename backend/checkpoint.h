#pragma once

// Checkpoints, from C++. A file that is not a whole checkpoint is a std::invalid_argument, and a
// failure of the system is a std::system_error.

#include <filesystem>
#include <string_view>
#include <variant>

#include "torch_ort.h"

namespace torch_ort {

struct Checkpoint {
  // A model's weights are "trainable/<name>" and "frozen/<name>". Any other name is free to use.
  std::map<std::string, at::Tensor> tensors;
  std::map<std::string, std::variant<int64_t, double, std::string>> properties;
};

// The tensors may be on any device. Whatever happens, the path holds the old file or the new one.
TORCH_ORT_API void save_checkpoint(const std::filesystem::path& path, const Checkpoint& checkpoint);

// The tensors are on the CPU.
TORCH_ORT_API Checkpoint load_checkpoint(const std::filesystem::path& path);

// The bytes of an ONNX model, with each of the checkpoint's weights in the initializer of its name.
// That must exist, and have the same shape and dtype.
TORCH_ORT_API std::string load_checkpoint_to_model(const std::filesystem::path& path,
                                                   std::string_view model);

}  // namespace torch_ort
