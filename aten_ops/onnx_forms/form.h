#pragma once

// The `onnx` column of the op table. A rule builds an op from the few that every executor has, but
// quantizers, optimizers and runtimes look for ONNX's own op. A form gives that op, or nothing for
// a call on which it would differ from PyTorch's. The rule is written then.

#include <functional>

#include "aten_ops/rule.h"
#include "runtime/export/onnx_node.h"
#include "runtime/export/size_algebra.h"

namespace torch_ort::aten_ops {

using runtime::exporting::literal_of;
using runtime::exporting::onnx_node;
using runtime::exporting::onnx_op;
using runtime::exporting::size_vector;

// What a form may know of the file that it goes into.
struct File {
  int64_t opset;
  runtime::exporting::SizeAlgebra& sizes;
  // Whether a size follows from the values in a tensor, so that no example says if it can be 0.
  std::function<bool(const Dim&)> depends_on_values;
  // Whether an Input is a weight with no negative element.
  std::function<bool(Value)> has_no_negatives;
  // These two are about the result of this call.
  bool feeds_only_products = false;
  bool needs_relative_accuracy = false;  // as the operand of a logarithm does
};

using Formed = std::optional<Value>;

// A form may give only the first results, and leave the others to the rule.
inline Values as_values(Formed first) { return first ? Values{*first} : Values(); }
inline Values as_values(Values all) { return all; }

using Form = Values (*)(Call& call, const File& file);

// Null for an op whose row has no `onnx`.
Form find_form(std::string_view op);

// The results of an op that has no rule for these tensors, but is one of ONNX's. It may give none.
Values form_without_rule(std::string_view op, const Values& tensors, const TensorTypes& results);

}  // namespace torch_ort::aten_ops
