// The device guard, through which PyTorch reaches the current device, streams and events.

#include "backend/device/guard.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/autograd/engine.h>

#include <array>
#include <chrono>
#include <utility>

#include "backend/device/device.h"
#include "backend/lazy/autograd_state.h"
#include "backend/lazy/capture.h"
#include "backend/torch_ort.h"

namespace torch_ort::backend {
namespace {

using Clock = std::chrono::steady_clock;

struct Event {
  c10::DeviceIndex device;
  Clock::time_point time;
};

thread_local std::array<c10::StreamId, kMaxDevices> current_streams{};

c10::Device resolve(c10::Device device) {
  if (!device.has_index()) return {kOrt, current_device()};
  check_device_index(device.index());
  return device;
}

// All of a device's streams are its one tape, so each is always ordered after the others.
class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kOrt; }
  c10::DeviceIndex deviceCount() const noexcept override { return kMaxDevices; }
  c10::Device getDevice() const override { return {kOrt, current_device()}; }
  void setDevice(c10::Device device) const override { choose_device(device.index()); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    set_current_device(device.index());
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = getDevice();
    set_current_device(device.index());
    return previous;
  }

  void synchronizeDevice(c10::DeviceIndex index) const override {
    synchronize(resolve({kOrt, index}).index());
  }

  // Autograd asks for this when a backward pass starts and before each of the device's nodes, which
  // is ahead of each choice of a thread.
  c10::Stream getStream(c10::Device device) const override {
    keep_backward_on_this_thread();
    return c10::Stream(c10::Stream::UNSAFE, resolve(device),
                       current_streams.at(resolve(device).index()));
  }

  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, resolve(device));
  }

  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    static std::atomic<c10::StreamId> last = 0;
    return c10::Stream(c10::Stream::UNSAFE, resolve(device), ++last);
  }

  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*is_urgent*/) const override {
    return getNewStream(device, 0);
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream previous = getStream(stream.device());
    current_streams.at(previous.device_index()) = stream.id();
    return previous;
  }

  void synchronizeStream(const c10::Stream& stream) const override {
    synchronizeDevice(stream.device_index());
  }

  // Pending work starts only when it is asked for, so a loop that polled would never end.
  bool queryStream(const c10::Stream& stream) const override {
    synchronizeStream(stream);
    return true;
  }

#if __has_include(<ATen/core/GraphImplInterface.h>)
  bool isStreamCapturing(const c10::Stream& /*stream*/) const override {
    const Capture* capture = Capture::of_this_thread();
    return capture != nullptr && !capture->runs_ops();
  }
#endif

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*index*/,
              c10::EventFlag flag) const override {
    const bool is_timed = flag != c10::EventFlag::PYTORCH_DEFAULT;
    if (is_timed) synchronizeStream(stream);
    destroyEvent(std::exchange(*event, new Event{stream.device_index(), Clock::now()}), 0);
  }

  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Event*>(event);
  }

  // A copy between two devices is complete when it returns, so there is nothing to wait for.
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}

  void synchronizeEvent(void* event) const override {
    if (event != nullptr) synchronizeDevice(static_cast<Event*>(event)->device);
  }

  bool queryEvent(void* event) const override {
    synchronizeEvent(event);
    return true;
  }

  double elapsedTime(void* start, void* end, c10::DeviceIndex /*index*/) const override {
    const auto elapsed = static_cast<Event*>(end)->time - static_cast<Event*>(start)->time;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }
};

}  // namespace

// Autograd starts a thread for each device that it knows when it is first used, and a process that
// is forked from one with such threads cannot differentiate. This device needs none, so autograd is
// started before it can see the guard.
void register_guard() {
  torch::autograd::Engine::get_default_engine().initialize_device_threads_pool();
  const c10::impl::DeviceGuardImplRegistrar registered(kOrt, new Guard());
}

}  // namespace torch_ort::backend
