#pragma once

#include <torch/custom_class.h>

#include <optional>
#include <string>
#include <vector>

#include "aten_ops/operator.h"
#include "backend/engine/op_sites.h"

namespace torch_ort::backend {

// An input of a graph that is to hold one of its outputs afterwards.
struct Mutation {
  size_t input;
  size_t output;
  graph::Ints order;  // of the axes in the output's memory
};

// Feeds the nodes of an FX graph to the rules. torch_ort/_fx/segment.py drives it, and writes each
// operand as a plain constant or as one of these tuples:
//
//   ("value", handle)     a tensor
//   ("number", handle, example)   a Python number that is computed; only export has these
//   ("complex", real, imaginary)   a Python number; only calls of kernels have these
//   ("list", item...)
//   ("symbol", index)     a symbolic integer, as are ("add" | "mul" | "floordiv" | "min" | "max",
//   a, b)
class FxLowering : public torch::CustomClassHolder {
 public:
  // `hints` has an example of each symbol's value.
  explicit FxLowering(std::vector<int64_t> hints) : hints_(std::move(hints)) {}

  // Types are (dtype, list of sizes). Each of these returns nothing if the graph cannot take it.
  std::optional<int64_t> input(const c10::IValue& type);
  std::optional<std::vector<int64_t>> call(const std::string& name, const c10::IValue& operands,
                                           const c10::IValue& result_types);
  // The same for an op that PyTorch's kernel is to compute as a step of the plan, on the executor
  // that a CompiledGraph would choose. Its tensors are ("value", handle, form), and each result is
  // (type, form). A form is (is complex, order of axes), as in runtime/graph/kernel_call.h.
  std::optional<std::vector<int64_t>> call_kernel(const std::string& name,
                                                  const c10::IValue& operands,
                                                  const c10::IValue& results, c10::Device device,
                                                  const std::string& executor);
  // The user's line for the calls that the graph has taken since the last one was noted.
  void note_line(const std::string& line);
  // The output's memory holds the value with its axes in this order.
  void output(int64_t handle, std::vector<int64_t> order);
  // The output's memory holds the value at these strides, and zeros in between.
  void output_with_gaps(int64_t handle, const c10::IValue& strides);

  // Like `output`, for one that is to become the contents of the input at this index.
  void overwrite(int64_t input, int64_t handle, std::vector<int64_t> order);

  const std::vector<Mutation>& mutations() const { return mutations_; }
  graph::Graph finish() { return std::move(g_).finish(); }
  const std::vector<const aten_ops::Operator*>& ops() const { return ops_; }

  const std::vector<OpSite>& sites() const { return sites_; }

 protected:
  // The nodes for a call that the op's row covers.
  virtual graph::Values lower(const aten_ops::Operator& op, aten_ops::Call& call);
  graph::Builder& builder() { return g_; }
  // Returns the index of a new symbol.
  int64_t add_symbol(int64_t hint) {
    hints_.push_back(hint);
    return std::ssize(hints_) - 1;
  }

 private:
  // Whether the op's row covers a call.
  bool accepts(const aten_ops::Operator& op, c10::ArrayRef<c10::IValue> operands,
               size_t result_count);
  graph::Value value(const c10::IValue& operand);
  aten_ops::Argument argument(const c10::IValue& operand, const aten_ops::Parameter& parameter);
  std::vector<aten_ops::Argument> arguments(const aten_ops::Operator& op,
                                            const c10::IValue& operands);
  aten_ops::Argument number(const c10::IValue& operand);
  c10::IValue example(const c10::IValue& operand, const c10::TypePtr& type);
  void note_op(const aten_ops::Operator& op, const c10::IValue& operands);

  std::vector<int64_t> hints_;
  graph::Builder g_;  // its only scalars are the seed and the offset of each random op
  std::vector<const aten_ops::Operator*> ops_;
  std::vector<OpSite> sites_;  // one for each op
  size_t sites_with_lines_ = 0;
  size_t output_count_ = 0;
  std::vector<Mutation> mutations_;
};

std::optional<graph::TensorType> parse_type(const c10::IValue& type);
graph::Dim parse_dim(const c10::IValue& operand);
graph::Shape parse_shape(const c10::IValue& operand);

}  // namespace torch_ort::backend
