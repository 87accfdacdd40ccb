#include "backend/compile/engine_choice.h"

#include "backend/device/device.h"
#include "backend/engine/settings.h"

namespace torch_ort::backend {

Engine& choose_engine(c10::Device device, const std::string& requested) {
  const c10::Device memory =
      device.is_privateuseone() ? tape_of(device.index()).engine().memory : device;
  TORCH_CHECK(memory.is_cpu() || memory.is_cuda(), "torch_ort cannot compile for tensors on ",
              device);
  const bool wants_gpu = memory_type_of(requested) == c10::kCUDA;
  // A model on a GPU has parts on the CPU, such as the arithmetic on a changing Python float.
  if (!requested.empty() && !(wants_gpu && device.is_cpu())) {
    TORCH_CHECK_VALUE(wants_gpu == memory.is_cuda(), "the executor '", requested,
                      "' cannot run a graph whose tensors are in ", memory, " memory");
    return engine_for(requested, memory.index());
  }
  if (device.is_privateuseone()) return tape_of(device.index()).engine();
  const std::string& preferred = settings().executor;
  const bool fits = !preferred.empty() && memory_type_of(preferred) == memory.type();
  return engine_for(fits ? preferred : default_executor_in(memory.type()), memory.index());
}

}  // namespace torch_ort::backend
