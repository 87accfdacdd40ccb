#include "backend/compile/export.h"

#include "backend/bytes.h"
#include "runtime/graph/serialize.h"
#include "runtime/ort/legalize.h"

namespace torch_ort::backend {

at::Tensor export_model(const c10::intrusive_ptr<FxLowering>& lowering) {
  return tensor_of_bytes(graph::serialize_standalone(
      runtime::ort::legalize_for_export(lowering->finish()), graph::Scalars::Random));
}

}  // namespace torch_ort::backend
