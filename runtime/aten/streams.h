#pragma once

// CUDA streams, through PyTorch's device-neutral interface. Host memory has only the one stream.

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <optional>

namespace torch_ort::runtime {

inline c10::Stream current_stream(c10::Device memory) {
  return c10::impl::getDeviceGuardImpl(memory.type())->getStream(memory);
}

// What is issued on `later` from now on starts when all that has been issued on `earlier` is done.
inline void order_streams(const c10::Stream& earlier, const c10::Stream& later) {
  if (earlier == later) return;
  c10::Event event(earlier.device_type());
  event.record(earlier);
  event.block(later);
}

// Moves a piece of work to the default stream, in its place among the work of the current one.
//
// PyTorch's allocator reuses a block as soon as it is freed, trusting that only the stream that
// allocated it has used it. The device's buffers and an executor's scratch memory outlive the
// user's `with torch.cuda.stream(...)`, so they belong to the default stream.
class OnDefaultStream {
 public:
  explicit OnDefaultStream(c10::Device memory) {
    const c10::Stream current = current_stream(memory);
    const c10::Stream standard(c10::Stream::DEFAULT, current.device());
    if (current == standard) return;
    order_streams(current, standard);
    users_ = exchange(standard);
  }

  OnDefaultStream(const OnDefaultStream&) = delete;
  OnDefaultStream& operator=(const OnDefaultStream&) = delete;

  ~OnDefaultStream() {
    if (!users_) return;
    try {
      order_streams(exchange(*users_), *users_);
    } catch (const c10::Error& error) {
      // Only a broken context fails here, and then so does every later call.
      TORCH_WARN(error.what_without_backtrace());
    }
  }

 private:
  static c10::Stream exchange(const c10::Stream& stream) {
    return c10::impl::getDeviceGuardImpl(stream.device_type())->exchangeStream(stream);
  }

  std::optional<c10::Stream> users_;
};

}  // namespace torch_ort::runtime
