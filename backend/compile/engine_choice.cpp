#include "backend/compile/engine_choice.h"

#include "backend/device/device.h"
#include "backend/engine/settings.h"

namespace torch_ort::backend {

Engine& choose_engine(c10::Device device, const std::string& requested) {
  const c10::Device memory =
      device.is_privateuseone() ? tape_of(device.index()).engine().memory : device;
  TORCH_CHECK(memory.is_cpu() || memory.is_cuda(), "torch_ort cannot compile for tensors on ",
              device);
  // A model on a GPU has parts on the CPU, such as the arithmetic on a changing Python float.
  if (!requested.empty() && !(requested == "cuda" && device.is_cpu())) {
    TORCH_CHECK_VALUE((requested == "cuda") == memory.is_cuda(), "the executor '", requested,
                      "' cannot run a graph whose tensors are in ", memory, " memory");
    return engine_for(requested, memory.index());
  }
  if (device.is_privateuseone()) return tape_of(device.index()).engine();
  if (memory.is_cuda()) return engine_for("cuda", memory.index());
  const std::string& preferred = settings().executor;
  return engine_for(preferred.empty() || preferred == "cuda" ? "cpu" : preferred, 0);
}

}  // namespace torch_ort::backend
