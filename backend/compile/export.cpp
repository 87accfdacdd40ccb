#include "backend/compile/export.h"

#include "backend/bytes.h"
#include "runtime/graph/serialize.h"
#include "runtime/ort/legalize.h"

namespace torch_ort::backend {

at::Tensor export_model(const c10::intrusive_ptr<FxLowering>& lowering, const c10::IValue& inputs,
                        const std::vector<std::string>& outputs, const c10::IValue& symbols,
                        const c10::IValue& assumptions, std::optional<int64_t> opset) {
  graph::Signature signature{.outputs = outputs, .opset = opset.value_or(graph::kOpset)};
  TORCH_CHECK_VALUE(signature.opset >= graph::kOldestOpset && signature.opset <= graph::kOpset,
                    "opset ", signature.opset, " cannot be written; choose one from ",
                    graph::kOldestOpset, " to ", graph::kOpset);
  for (const c10::IValue& entry : inputs.toTupleRef().elements()) {
    const auto& fields = entry.toTupleRef().elements();
    auto& input = signature.inputs.emplace_back(graph::Signature::Input{fields[0].toStringRef()});
    if (fields[1].isNone()) continue;
    const at::Tensor& weight = fields[1].toTensor();
    input.weight.emplace(static_cast<const char*>(weight.const_data_ptr()), weight.nbytes());
  }
  for (const c10::IValue& entry : symbols.toTupleRef().elements()) {
    const auto& fields = entry.toTupleRef().elements();
    signature.symbols.push_back(
        {fields[0].toStringRef(), static_cast<size_t>(fields[1].toInt()), fields[2].toInt()});
  }
  for (const c10::IValue& entry : assumptions.toTupleRef().elements()) {
    const auto& fields = entry.toTupleRef().elements();
    signature.assumptions.push_back({parse_dim(fields[0]), fields[1].toStringRef()});
  }
  return tensor_of_bytes(graph::serialize_standalone(
      runtime::ort::legalize_for_export(lowering->finish()), signature));
}

}  // namespace torch_ort::backend
