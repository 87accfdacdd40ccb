// What PyTorch asks of an accelerator: the device guard, and the hooks that claim() registers.

#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <utility>

#include "backend/device.h"
#include "backend/generator.h"
#include "backend/tensor_ops.h"
#include "backend/torch_ort.h"

namespace torch_ort {
namespace backend {
namespace {

// A device has one stream: its tape.
class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kOrt; }
  c10::DeviceIndex deviceCount() const noexcept override { return kMaxDevices; }
  c10::Device getDevice() const override { return {kOrt, current_device()}; }
  void setDevice(c10::Device device) const override { set_current_device(device.index()); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { setDevice(device); }

  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return getStream(stream.device());
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    synchronizeDevice(stream.device_index());
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    synchronize(index == -1 ? current_device() : index);
  }

  // Autograd orders devices with events. A copy between two of them is already complete when it
  // returns, so there is nothing to wait for.
  void record(void** /*event*/, const c10::Stream& /*stream*/, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {}
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
};

// Registered on loading, and not by claim(), so that autograd makes its queues for the device.
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard)

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  c10::DeviceIndex deviceCount() const override {
    return static_cast<c10::DeviceIndex>(device_count());
  }
  c10::DeviceIndex getCurrentDevice() const override { return current_device(); }
  void setCurrentDevice(c10::DeviceIndex index) const override { set_current_device(index); }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generator(index);
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return new_generator(index);
  }

  bool isPinnedPtr(const void* data) const override {
    return gpu_count() > 0 && at::detail::getCUDAHooks().isPinnedPtr(data);
  }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    return gpu_count() > 0 ? at::detail::getCUDAHooks().getPinnedMemoryAllocator()
                           : c10::GetCPUAllocator();
  }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

}  // namespace
}  // namespace backend

void claim() {
  static const bool claimed = [] {
    c10::register_privateuse1_backend("ort");
    at::RegisterPrivateUse1HooksInterface(new backend::Hooks());
    return true;
  }();
  static_cast<void>(claimed);
}

}  // namespace torch_ort
