#pragma once

#include <string>

#include "runtime/executor.h"
#include "runtime/ort/api.h"

namespace torch_ort::runtime::ort {

void append_provider(OrtEnv& env, OrtSessionOptions& session, const std::string& name,
                     Options options);

}  // namespace torch_ort::runtime::ort
