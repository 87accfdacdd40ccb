#pragma once

// An Aten node is a whole call of one of PyTorch's ops: a composite that keeps the op's name and
// arguments, and usually has a body of simpler nodes. Each consumer of a graph chooses what to make
// of it. The planner fuses the body or calls PyTorch's kernel, and the writer of ONNX files takes
// ONNX's own op or the body.

#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "runtime/graph/builder.h"

namespace torch_ort::graph {

// A Python number. It takes a smaller part in type promotion than a tensor does.
struct PythonNumber {
  Value value;
};

using OptionalValues = std::vector<std::optional<Value>>;

// One argument of an ATen op. Integers and bools are Dims.
using Argument = std::variant<std::monostate, Value, PythonNumber, Dim, double, std::string, Shape,
                              OptionalValues>;
using TensorTypes = std::vector<TensorType>;

// What an Aten node knows besides its inputs and sizes.
struct AtenCall {
  // Computes the results from the arguments, in simpler nodes.
  using Body = std::function<Values(Builder&, std::vector<Argument>, TensorTypes)>;

  // Where one argument is. Passes rewrite a node's inputs and sizes, so those are kept on the node.
  struct Slot {
    enum class Kind : uint8_t {
      None,
      Tensor,    // the next input
      Tensors,   // the next inputs, one for each entry of `is_present` that is true
      Number,    // the next input, cast to `dtype`
      Literal,   // a Python number that is `literal`, in `dtype`
      Integer,   // the next entry of the node's sizes
      Integers,  // the next entry of the node's sizes
      Real,      // `literal`
      Text,      // `text`
    };

    Kind kind = Kind::None;
    DType dtype = DType::Float64;
    int64_t literal = 0;  // the bits of a double, if `dtype` is a floating one
    std::string text;
    std::vector<bool> is_present;

    Number number() const;
    bool operator==(const Slot&) const = default;
  };

  std::string name;                      // such as "aten::cummax"
  Body body;                             // empty if only PyTorch's kernel computes the op
  bool is_kernel_faster_on_cpu = false;  // than the body
  bool is_kernel_faster_on_gpu = false;
  DType default_dtype = DType::Float32;
  std::shared_ptr<KernelError> error;  // of a call with no body
  // add_aten_call() fills these in. The results' shapes are the last of the node's sizes.
  std::vector<Slot> slots;
  std::vector<DType> result_dtypes;
};

// Returns the node, and an Extra for each further result. The first result must have elements.
Values add_aten_call(Builder& g, AtenCall call, const std::vector<Argument>& arguments,
                     const TensorTypes& results);

// What add_aten_call() was given, for a node with these inputs.
std::vector<Argument> arguments_of(Builder& g, const Node& node, const Values& inputs);
TensorTypes results_of(const Node& node);

// Whether two nodes with equal inputs and sizes compute the same, as far as their calls can tell.
bool have_same_call(const Node& a, const Node& b);

}  // namespace torch_ort::graph
