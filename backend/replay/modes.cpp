#include "backend/replay/modes.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/autocast_mode.h>
#include <c10/util/flat_hash_map.h>
#include <c10/util/hash.h>
#include <torch/csrc/autograd/anomaly_mode.h>
#include <torch/csrc/autograd/forward_grad.h>
#include <torch/csrc/autograd/graph_task.h>

#include "backend/device/device.h"
#include "backend/engine/settings.h"
#include "backend/lazy/capture.h"
#include "runtime/aten/math_settings.h"

namespace torch_ort::backend {
namespace {

bool must_see_each_op() {
  // Fake tensors leave Dense included, which changes nothing.
  const c10::DispatchKeySet added = c10::impl::tls_local_dispatch_key_set().included_ -
                                    c10::default_included_set -
                                    c10::DispatchKeySet(c10::DispatchKey::Dense);
  return added.highestFunctionalityKey() != c10::DispatchKey::Undefined ||
         Capture::of_this_thread() != nullptr || settings().check ||
         torch::autograd::get_current_graph_task_id() != -1 ||
         !at::SavedTensorDefaultHooks::get_tls_state().stack.empty() ||
         torch::autograd::AnomalyMode::is_enabled() ||
         torch::autograd::ForwardADLevel::try_get_by_idx(0) != nullptr;
}

}  // namespace

Modes current_modes() {
  return {static_cast<int64_t>(c10::impl::tls_local_dispatch_key_set().excluded_.raw_repr()),
          static_cast<int64_t>(c10::GradMode::is_enabled()),
          static_cast<int64_t>(c10::InferenceMode::is_enabled()),
          static_cast<int64_t>(at::autocast::get_autocast_dtype(kOrt)),
          static_cast<int64_t>(c10::get_default_dtype_as_scalartype()),
          static_cast<int64_t>(runtime::current_math_settings()),
          current_device()};
}

int64_t signature_of(at::TensorList arguments) {
  if (must_see_each_op()) return 0;
  size_t hash = 0;
  const auto add = [&](auto word) { hash = c10::hash_combine(hash, static_cast<size_t>(word)); };
  for (const int64_t mode : current_modes()) add(mode);
  ska::flat_hash_map<const c10::StorageImpl*, const at::Tensor*> first_on_storage;
  for (const at::Tensor& x : arguments) {
    add(x.key_set().raw_repr());
    if (x.layout() != at::kStrided || x.is_nested() || !x.has_storage()) continue;
    if (arguments.size() > 1) {
      const at::Tensor* first =
          first_on_storage.emplace(x.storage().unsafeGetStorageImpl(), &x).first->second;
      add(&x - first);
      add(x.storage_offset() - first->storage_offset());
    }
    add(x.scalar_type());
    add(x.get_device());
    add(x.requires_grad());
    add(x.dim());
    for (const int64_t size : x.sizes()) add(size);
    for (const int64_t stride : x.strides()) add(stride);
  }
  return static_cast<int64_t>(hash | 1);
}

}  // namespace torch_ort::backend
