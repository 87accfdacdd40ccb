#pragma once

#include "backend/compile/fx_lowering.h"
#include "backend/export/model_passes.h"

namespace torch_ort::backend {

// Takes the nodes of an FX graph, and writes them as an ONNX graph. torch_ort/_writing/lowering.py
// drives it, with operands and types as FxLowering describes them. Values are named by handles.
class ModelLowering : public FxLowering {
 public:
  using Handles = std::vector<int64_t>;

  ModelLowering(int64_t opset, bool is_for_inference)
      : FxLowering({}), options_{opset, is_for_inference} {}

  // `training` is a ModelInput::Training. With no weight, the model is given the input when it
  // runs.
  int64_t add_input(std::string name, const c10::IValue& type, std::optional<at::Tensor> weight,
                    int64_t training, bool is_kept);
  // Calls are checked with `hint` in the symbol's place.
  int64_t new_symbol(int64_t hint);
  // A symbol is an axis of a value or, with no axis, the only element of an int64 vector.
  void bind(int64_t symbol, int64_t handle, std::optional<int64_t> axis);

  // A refusal names this number for all that is added from now on.
  void begin_op(int64_t number);
  // As FxLowering::call(), but it also takes the few ops that are ONNX's and have no rule. It may
  // return only the first results of those.
  std::optional<Handles> add_call(const std::string& name, const c10::IValue& operands,
                                  const c10::IValue& result_types);
  // One of ONNX's ops. `proto` has the bytes of a NodeProto with its attributes, and maybe its
  // name.
  Handles add_node(const std::string& op, const c10::List<std::optional<int64_t>>& operands,
                   const c10::IValue& result_types, const at::Tensor& proto);
  // An integer expression or a constant, or else the value of a ("value", handle), as this type.
  int64_t add_number(const c10::IValue& operand, const c10::IValue& type);

  // Returns (bytes of a GraphProto, (name, weight, is learned)...), with the weights that the file
  // must hold. For an op that cannot be written, it returns (its number, the reason) instead.
  c10::IValue write(std::vector<std::string> names, const Handles& outputs, const Handles& checks);

 private:
  graph::Values lower(const aten_ops::Operator& op, aten_ops::Call& call) override;
  graph::Value at(int64_t handle) { return {builder(), static_cast<graph::ValueId>(handle)}; }

  ModelOptions options_;
  graph::OpIndex op_ = graph::kNoOp;
  std::vector<ModelInput> inputs_;
  std::vector<std::pair<int64_t, std::optional<int64_t>>> symbols_;  // a handle and an axis
};

}  // namespace torch_ort::backend
