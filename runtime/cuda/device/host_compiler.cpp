#include <fmt/format.h>

#include <array>
#include <cstdio>
#include <cstdlib>

#include "generated/device_sources.h"
#include "runtime/cuda/device/compiler.h"
#include "runtime/cuda/device/files.h"
#include "runtime/graph/ensure.h"

namespace torch_ort::runtime::cuda {
namespace {

// Signed integers wrap on a GPU, and kernels read memory through pointers of several types.
constexpr const char* kOptions =
    "-std=c++17 -O1 -w -fwrapv -fno-strict-aliasing -fno-math-errno -fno-exceptions "
    "-ffp-contract=off -fno-gnu-unique -fPIC -shared -nodefaultlibs -DTORCH_ORT_HOST_KERNEL";

struct Outcome {
  bool succeeded;
  std::string output;
};

Outcome run_command(const std::string& command) {
  FILE* pipe = popen((command + " 2>&1").c_str(), "re");
  if (pipe == nullptr) return {false, "no process could be started"};
  std::string output;
  std::array<char, 4096> chunk{};
  while (fgets(chunk.data(), chunk.size(), pipe) != nullptr) output += chunk.data();
  return {pclose(pipe) == 0, output};
}

std::string shell_word(const std::filesystem::path& path) {
  std::string word = "'";
  for (const char character : path.string()) {
    word += character == '\'' ? std::string("'\\''") : std::string(1, character);
  }
  return word + "'";
}

}  // namespace

Compiler host_compiler() {
  const char* chosen = std::getenv("CXX");
  const std::string compiler = chosen != nullptr ? chosen : "c++";
  const auto [found, version] = run_command(compiler + " --version");
  if (!found) {
    throw std::runtime_error("the 'cuda-host' executor needs g++ 12 or newer, as c++ or $CXX: " +
                             version);
  }
  const auto compile = [compiler](const std::string& text, const std::filesystem::path& binary) {
    const auto source = std::filesystem::path(binary).concat(".cpp");
    write_file(source, text);
    const auto [succeeded, output] =
        run_command(fmt::format("{} {} {} -o {} -lm -lc -lgcc", compiler, kOptions,
                                shell_word(source), shell_word(binary)));
    ensure(succeeded, output);
    std::filesystem::remove(source);
  };
  return {fmt::format("// {} {}\n{}\n{}\n", version.substr(0, version.find('\n')), kOptions,
                      kHostShim, kPrelude),
          compile};
}

}  // namespace torch_ort::runtime::cuda
