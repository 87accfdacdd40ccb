// ONNX Runtime's providers: those that it was built with, and plug-ins.

#include "runtime/ort/providers.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <mutex>

#include "runtime/ort/environment.h"
#include "runtime/ort/executor.h"

namespace torch_ort::runtime::ort {
namespace {

// By OrtHardwareDeviceType.
constexpr std::array<std::string_view, 3> kHardware{"cpu", "gpu", "npu"};

// ONNX Runtime's own builds of these are not chosen by name, as the others are. They would also
// copy every weight to the GPU for every run, since a provider gets its tensors in host memory.
constexpr std::array<std::string_view, 2> kRefused{"CUDAExecutionProvider",
                                                   "TensorrtExecutionProvider"};

bool is_refused(std::string_view name) { return std::ranges::count(kRefused, name) != 0; }

// A plug-in takes a while to load, so that waits until a provider is asked for by name.
struct Plugins {
  std::mutex mutex;
  std::vector<std::string> unloaded;
};

Plugins& plugins() {
  static Plugins instance;
  return instance;
}

// Each pair of a provider and hardware that it can use.
std::vector<const OrtEpDevice*> provider_devices(OrtEnv& env) {
  const std::lock_guard lock(plugins().mutex);
  for (auto& unloaded = plugins().unloaded; !unloaded.empty();) {
    const std::string path = std::move(unloaded.back());
    unloaded.pop_back();
    check(api().RegisterExecutionProviderLibrary(&env, path.c_str(), path.c_str()));
  }
  const OrtEpDevice* const* devices = nullptr;
  size_t count = 0;
  check(api().GetEpDevices(&env, &devices, &count));
  return {devices, devices + count};
}

}  // namespace

void add_provider_library(const std::string& path) {
  const std::lock_guard lock(plugins().mutex);
  plugins().unloaded.push_back(path);
}

std::vector<std::string> available_providers(int threads) {
  const auto devices = provider_devices(environment(threads));
  char** names = nullptr;
  int count = 0;
  check(api().GetAvailableProviders(&names, &count));
  std::vector<std::string> providers(names, names + count);
  check(api().ReleaseAvailableProviders(names, count));
  std::erase_if(providers, is_refused);
  for (const OrtEpDevice* device : devices) {
    const std::string name = api().EpDevice_EpName(device);
    if (std::ranges::count(providers, name) == 0) providers.push_back(name);
  }
  return providers;
}

void check_not_refused(const std::string& provider, int threads) {
  // A plug-in may bring a provider of the same name.
  if (!is_refused(provider) || std::ranges::count(available_providers(threads), provider) != 0)
    return;
  throw std::invalid_argument(
      fmt::format("torch_ort does not run on ONNX Runtime's {}. On an NVIDIA GPU, use the executor "
                  "'cuda', or write a model for that provider with torch_ort.export",
                  provider));
}

void append_provider(OrtEnv& env, OrtSessionOptions& session, const std::string& name,
                     Options options) {
  const auto hardware = options.extract("hardware");
  auto devices = provider_devices(env);
  std::erase_if(devices, [&](const OrtEpDevice* device) {
    const auto type = api().HardwareDevice_Type(api().EpDevice_Device(device));
    return api().EpDevice_EpName(device) != name ||
           (hardware && hardware.mapped() != kHardware.at(type));
  });
  if (devices.empty() && hardware) {
    throw std::invalid_argument(fmt::format(
        "{} has no hardware '{}' here; that option is cpu, gpu or npu", name, hardware.mapped()));
  }
  std::vector<const char*> keys;
  std::vector<const char*> values;
  for (const auto& [key, value] : options) {
    keys.push_back(key.c_str());
    values.push_back(value.c_str());
  }
  check(devices.empty()
            ? api().SessionOptionsAppendExecutionProvider(&session, name.c_str(), keys.data(),
                                                          values.data(), keys.size())
            : api().SessionOptionsAppendExecutionProvider_V2(
                  &session, &env, devices.data(), 1, keys.data(), values.data(), keys.size()));
}

}  // namespace torch_ort::runtime::ort
