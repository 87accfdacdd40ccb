// Copies to, from and within the device.

#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/_local_scalar_dense.h>
#include <torch/library.h>

#include <array>

#include "aten_ops/shapes.h"
#include "backend/device/allocator.h"
#include "backend/device/device.h"
#include "backend/device/pinned_memory.h"
#include "backend/engine/profile.h"
#include "backend/engine/stats.h"
#include "backend/lazy/capture.h"
#include "backend/on_claim.h"
#include "backend/ops/dispatch.h"
#include "backend/ops/kernel_steps.h"
#include "runtime/aten/complex.h"
#include "runtime/aten/memory.h"

namespace torch_ort::backend {
namespace {

bool try_record_copy(const at::Tensor& to, const at::Tensor& from) {
  static const aten_ops::Operator& copy = *find_operator("aten::copy");
  if (to.is_complex() && to.dtype() == from.dtype() && to.is_conj() == from.is_conj()) {
    return try_record_copy(runtime::parts_of(to), runtime::parts_of(from));
  }
  const std::array<c10::IValue, 3> arguments{to, from, false};
  return is_lowerable(copy, arguments) && has_distinct_elements(to) &&
         tape_of(to).record({copy, arguments, {&to, 1}, settings_for(copy)});
}

void copy_in_place(const at::Tensor& to, const at::Tensor& from) {
  const NativeWork work(to.device());
  const at::Tensor target = materialize(to, Access::Write);
  target.copy_(from.is_privateuseone() ? materialize(from) : from);
}

void copy_within_device(const at::Tensor& to, const at::Tensor& from) {
  at::assert_no_partial_overlap(to, from);
  if (try_record_copy(to, from)) return;
  check_fallback_allowed("aten::copy_");
  static const c10::OperatorHandle copy = handle_of("aten::copy_");
  torch::jit::Stack stack{to, from, false};
  if (!try_record_kernel(copy, stack, to.device())) copy_in_place(to, from);
  count_fallback("aten::copy_");
}

// The source may go away afterwards. It may change too, unless it is pinned and `non_blocking`.
void upload(const at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  const NativeWork work(to.device());
  Tape& tape = tape_of(to);
  stop_sharing_clones(to.storage());
  LazyStorage& storage = lazy_storage(to);
  tape.note_held(to.nbytes());
  const bool fills =
      to.is_non_overlapping_and_dense() && to.storage_offset() == 0 && to.nbytes() == storage.bytes;
  const at::Tensor staged = runtime::tensor_on(
      tape.engine().allocate(to.nbytes()), to.dtype(), to.sizes(),
      fills ? to.strides() : at::IntArrayRef(graph::contiguous_strides(to.sizes().vec())));
  staged._set_conj(to.is_conj());
  staged._set_neg(to.is_neg());
  // Only pinned memory is still read after an asynchronous copy returns. PyTorch's own allocator
  // keeps a block until then, which the owner of other pinned memory may not.
  const bool outlasts_copy =
      non_blocking && from.has_storage() && from.storage().allocator() == pinned_allocator();
  const bool is_queued = staged.is_cuda() && (outlasts_copy || !from.is_pinned());
  profile::time_copy(tape.engine(), profile::Kind::Transfer, "to the device", staged,
                     [&] { staged.copy_(from, is_queued); });
  // A recording keeps the uploaded bytes, so they must be in a storage that no op writes.
  Capture* capture = Capture::of_this_thread();
  if (fills && capture == nullptr && tape.try_replace(storage, staged.storage())) return;
  const at::Tensor source =
      runtime::tensor_on(adopt_buffer(storage.device, staged.storage()), staged);
  if (capture != nullptr) capture->note_constant(source.storage());
  if (!try_record_copy(to, source)) copy_in_place(to, staged);
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  if (!to.is_privateuseone()) {
    const NativeWork work(from.device());
    const at::Tensor source = read(from);
    profile::time_copy(tape_of(from).engine(), profile::Kind::Transfer, "from the device", source,
                       [&] { to.copy_(source); });
    return to;
  }
  at::assert_no_internal_overlap(to);
  if (!aten_ops::broadcasts_to(from, to.sizes())) {
    const auto sizes = at::infer_size_dimvector(to.sizes(), from.sizes());
    TORCH_CHECK(false, "output with shape ", to.sizes(), " doesn't match the broadcast shape ",
                at::IntArrayRef(sizes));
  }
  if (to.numel() == 0) return to;
  if (from.device() == to.device()) {
    copy_within_device(to, from);
  } else {
    const NativeWork at_source(from.device());
    upload(to, from.is_privateuseone() ? materialize(from) : from, non_blocking);
  }
  return to;
}

at::Scalar read_scalar(const at::Tensor& self) {
  const NativeWork work(self.device());
  return at::_local_scalar_dense(read(self));
}

IMPL_ON_CLAIM(aten, PrivateUse1, m) {
  m.impl("_copy_from", copy_from);
  m.impl("_local_scalar_dense", read_scalar);
}

// PyTorch would resolve a conjugate or negative view by copying it, which leads back here.
IMPL_ON_CLAIM(aten, Conjugate, m) { m.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
IMPL_ON_CLAIM(aten, Negative, m) { m.impl("_copy_from", torch::CppFunction::makeFallthrough()); }

}  // namespace
}  // namespace torch_ort::backend
