#pragma once

#include "backend/compile/fx_lowering.h"

namespace torch_ort::backend {

// The bytes of an ONNX model, as a uint8 tensor. serialize_standalone describes its inputs.
at::Tensor export_model(const c10::intrusive_ptr<FxLowering>& lowering);

}  // namespace torch_ort::backend
