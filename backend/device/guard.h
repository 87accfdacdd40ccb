#pragma once

namespace torch_ort::backend {

void register_guard();

}  // namespace torch_ort::backend
