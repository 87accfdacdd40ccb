#pragma once

#include "backend/compile/fx_lowering.h"

namespace torch_ort::backend {

// The bytes of an ONNX model, as a uint8 tensor. Each of `inputs` is (name, contiguous cpu weight
// or None), each of `symbols` is (name, index of an input, axis), and each of `assumptions` is
// (size, message).
at::Tensor export_model(const c10::intrusive_ptr<FxLowering>& lowering, const c10::IValue& inputs,
                        const std::vector<std::string>& outputs, const c10::IValue& symbols,
                        const c10::IValue& assumptions, std::optional<int64_t> opset);

}  // namespace torch_ort::backend
