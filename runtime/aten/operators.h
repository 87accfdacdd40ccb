#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <string>
#include <string_view>

namespace torch_ort::runtime {

// The dispatcher's entry for a name such as "aten::add.Tensor".
inline c10::OperatorHandle handle_of(std::string_view name) {
  const size_t dot = name.find('.');
  const std::string base(name.substr(0, dot));
  const std::string overload(dot == std::string_view::npos ? "" : name.substr(dot + 1));
  return c10::Dispatcher::singleton().findSchemaOrThrow(base.c_str(), overload.c_str());
}

}  // namespace torch_ort::runtime
