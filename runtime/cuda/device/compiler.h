#pragma once

#include <filesystem>
#include <functional>
#include <string>

namespace torch_ort::runtime::cuda {

// Turns the text of a kernel into a file that a driver can load.
struct Compiler {
  // What goes ahead of each kernel. It starts with a comment that names the compiler, its version
  // and its options, so the whole text is all that a cache has to compare.
  std::string preamble;
  std::function<void(const std::string& text, const std::filesystem::path& binary)> compile;
};

// For a GPU such as "sm_90". Throws if that is too old for the NVRTC that PyTorch brought.
Compiler nvrtc_compiler(const std::string& architecture);
// $CXX, or else c++.
Compiler host_compiler();

}  // namespace torch_ort::runtime::cuda
