#include "backend/engine/flags.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>

#include "runtime/aten/memory.h"

namespace torch_ort::backend {

Flags::Flags(const c10::Storage& memory)
    : host_(runtime::bytes_of(memory, static_cast<int64_t>(memory.nbytes()))) {
  if (host_.is_cpu()) return;
  const runtime::PlainDispatch plain;
  // A storage from this allocator is pinned, whichever device has claimed to be the accelerator.
  const c10::Storage pinned(c10::Storage::use_byte_size_t(), host_.numel(),
                            at::detail::getCUDAHooks().getPinnedMemoryAllocator());
  host_ = runtime::bytes_of(pinned, host_.numel()).copy_(host_, /*non_blocking=*/true);
  copied_.emplace(c10::kCUDA)
      .record(c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(memory.device()));
}

std::span<const uint8_t> Flags::bytes() const {
  if (copied_) copied_->synchronize();
  return {host_.const_data_ptr<uint8_t>(), static_cast<size_t>(host_.numel())};
}

bool Flags::are_clear() const {
  return std::ranges::all_of(bytes(), [](uint8_t byte) { return byte == 0; });
}

}  // namespace torch_ort::backend
