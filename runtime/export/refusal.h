#pragma once

#include <stdexcept>
#include <string>

#include "runtime/graph/graph.h"

namespace torch_ort::runtime::exporting {

// Says why an op cannot be written. The front end adds its arguments and the user's line.
struct Refusal : std::runtime_error {
  Refusal(graph::OpIndex op, const std::string& reason) : std::runtime_error(reason), op(op) {}

  graph::OpIndex op;
};

}  // namespace torch_ort::runtime::exporting
