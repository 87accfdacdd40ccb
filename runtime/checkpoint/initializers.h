#pragma once

#include "runtime/checkpoint/format.h"

namespace torch_ort::checkpoint {

// The bytes of an ONNX model, with the checkpoint's weights in its initializers.
std::string replace_initializers(const Reader& reader, std::string_view model);

}  // namespace torch_ort::checkpoint
