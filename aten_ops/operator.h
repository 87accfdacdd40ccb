#pragma once

// The rows of the op table, as the generator compiles them.

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "aten_ops/rule.h"

namespace torch_ort::aten_ops {

using Arguments = c10::ArrayRef<c10::IValue>;

class Outputs;

// An argument that a rule reads.
struct Parameter {
  size_t position;
  // Whether a number in this place becomes an input of the graph, so that it can change freely.
  bool lifted;
  // The values for which it is a constant all the same, because the rule can then do less.
  std::vector<double> fixed;

  bool is_fixed(double number) const {
    return std::find(fixed.begin(), fixed.end(), number) != fixed.end();
  }
};

struct Operator {
  std::string_view name;  // such as "aten::add.Tensor"
  size_t arity;           // without out arguments
  std::vector<Parameter> parameters;
  bool is_random;   // its rule gets a seed and an offset after the arguments
  bool has_checks;  // it can fail on its values
  bool is_layer;    // it applies a weight, so a trace is best cut after it
  bool is_slow;     // it takes about as long for each element as a sort does
  bool takes_float8;
  bool is_pointwise;             // so it makes no library call
  bool is_kernel_faster_on_cpu;  // PyTorch's own, than the nodes of the rule
  bool is_kernel_faster_on_gpu;
  Rule rule;
  // Whether the rule covers these arguments. If not, PyTorch computes the op or raises its error.
  bool (*covers)(Arguments);
  // Checks the arguments and sets up the outputs, or returns false to leave the call to PyTorch.
  bool (*infer)(Arguments, Outputs&);
};

enum class Variant : uint8_t { Functional, InPlace, Out };

// One of an operator's entry points on the device.
struct EntryPoint {
  const char* name;
  Variant variant;
  const Operator* op;
  const char* schema;  // null unless the op is our own
};

std::span<const Operator> operators();
std::span<const EntryPoint> entry_points();

}  // namespace torch_ort::aten_ops
