#include <dlfcn.h>

#include "runtime/cuda/device/driver.h"
#include "runtime/support/shared_library.h"

namespace torch_ort::runtime::cuda {

std::unique_ptr<Driver> make_gpu_driver(int gpu) {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&make_gpu_driver), &self);
  // Never unloaded, since drivers last as long as the process.
  static const auto* library = new SharedLibrary(
      std::filesystem::path(self.dli_fname).replace_filename("libtorch_ort_gpu.so"),
      "the 'cuda' executor is not available; install the CUDA Toolkit and build torch_ort again");
  return std::unique_ptr<Driver>(library->function<Driver*(int)>("torch_ort_new_gpu_driver")(gpu));
}

}  // namespace torch_ort::runtime::cuda
