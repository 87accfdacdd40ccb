#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <memory>
#include <vector>

#include "generated/device_sources.h"
#include "runtime/cuda/device/compiler.h"
#include "runtime/cuda/device/files.h"
#include "runtime/graph/ensure.h"
#include "runtime/support/shared_library.h"

namespace torch_ort::runtime::cuda {
namespace {

constexpr int kInvalidOption = 5;  // an nvrtcResult
// A product that is fused into a sum is not rounded. So in softmax(x * s), x * s less its own
// maximum would not be 0, and for a large x the result would be NaN.
constexpr const char* kRounding = "--fmad=false";

// A CUDA build of PyTorch has already loaded its NVRTC, which the loader then finds by name.
const SharedLibrary& library() {
  static const auto* instance = [] {
    const bool is_12 = dlopen("libnvrtc.so.12", RTLD_LAZY | RTLD_NOLOAD) != nullptr;
    return new SharedLibrary(is_12 ? "libnvrtc.so.12" : "libnvrtc.so.13",
                             "NVRTC, which comes with CUDA builds of PyTorch, cannot be loaded");
  }();
  return *instance;
}

template <class... Arguments>
int call(const char* name, Arguments... arguments) {
  return library().function<int(Arguments...)>(name)(arguments...);
}

std::string fetch(void* program, const char* get_size, const char* get_data) {
  size_t size = 0;
  ensure(call(get_size, program, &size) == 0, get_size);
  std::string data(size, '\0');
  ensure(call(get_data, program, data.data()) == 0, get_data);
  return data;
}

std::string version() {
  int major = 0;
  int minor = 0;
  call("nvrtcVersion", &major, &minor);
  return fmt::format("NVRTC {}.{}", major, minor);
}

// Such as 90 for sm_90, in rising order.
std::vector<int> known_capabilities() {
  int count = 0;
  ensure(call("nvrtcGetNumSupportedArchs", &count) == 0, "nvrtcGetNumSupportedArchs");
  std::vector<int> capabilities(count);
  ensure(call("nvrtcGetSupportedArchs", capabilities.data()) == 0, "nvrtcGetSupportedArchs");
  return capabilities;
}

// For a GPU that NVRTC does not know, this is PTX of an earlier one, which the driver finishes.
std::string target_for(const std::string& architecture) {
  if (!architecture.starts_with("sm_")) return architecture;
  int capability = 0;
  const char* end = architecture.data() + architecture.size();
  if (std::from_chars(architecture.data() + 3, end, capability).ptr != end) return architecture;
  const std::vector<int> known = known_capabilities();
  const auto later = std::ranges::upper_bound(known, capability);
  if (later == known.begin()) {
    throw std::runtime_error(
        fmt::format("{} cannot compile for {}, since its oldest architecture is sm_{}. Install a "
                    "PyTorch that was built for an older CUDA, or set TORCH_ORT_EXECUTOR=cpu",
                    version(), architecture, known.front()));
  }
  return later[-1] == capability ? architecture : fmt::format("compute_{}", later[-1]);
}

std::string compile(const std::string& text, const std::string& architecture) {
  void* program = nullptr;
  const char* const* no_headers = nullptr;
  ensure(call("nvrtcCreateProgram", &program, text.c_str(), "fused.cu", 0, no_headers,
              no_headers) == 0,
         "nvrtcCreateProgram");
  const auto destroy = [](void** handle) { call("nvrtcDestroyProgram", handle); };
  const std::unique_ptr<void*, decltype(destroy)> owner(&program, destroy);

  const std::string target = "--gpu-architecture=" + architecture;
  const std::array options{target.c_str(), "--std=c++17", kRounding};
  const int result = call("nvrtcCompileProgram", program, int{options.size()}, options.data());
  if (result == kInvalidOption) {
    throw std::runtime_error(fmt::format("NVRTC cannot compile for '{}'", architecture));
  }
  if (result != 0) {
    internal_error(fetch(program, "nvrtcGetProgramLogSize", "nvrtcGetProgramLog") + text);
  }
  if (architecture.starts_with("compute_")) return fetch(program, "nvrtcGetPTXSize", "nvrtcGetPTX");
  return fetch(program, "nvrtcGetCUBINSize", "nvrtcGetCUBIN");
}

}  // namespace

Compiler nvrtc_compiler(const std::string& architecture) {
  const std::string target = target_for(architecture);
  return {fmt::format("// {} {} for {:?}\n{}\n", version(), kRounding, target, kPrelude),
          [target](const std::string& text, const std::filesystem::path& binary) {
            write_file(binary, compile(text, target));
          }};
}

}  // namespace torch_ort::runtime::cuda
