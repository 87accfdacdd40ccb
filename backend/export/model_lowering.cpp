#include "backend/export/model_lowering.h"

#include <torch/library.h>

#include "aten_ops/lowering.h"
#include "aten_ops/onnx_forms/form.h"
#include "backend/bytes.h"
#include "runtime/export/refusal.h"

namespace torch_ort::backend {
namespace {

using namespace graph;
using namespace runtime::exporting;
using c10::ivalue::Tuple;

TensorTypes parse_types(const c10::IValue& types) {
  TensorTypes parsed;
  for (const c10::IValue& type : types.toTupleRef().elements())
    parsed.push_back(parse_type(type).value());
  return parsed;
}

std::optional<int64_t> handle_in(const c10::IValue& operand) {
  if (!operand.isTuple()) return std::nullopt;
  const auto& parts = operand.toTupleRef().elements();
  return parts[0].toStringView() == "value" ? std::optional(parts[1].toInt()) : std::nullopt;
}

ModelLowering::Handles handles_of(const Values& values) {
  ModelLowering::Handles handles;
  for (const Value value : values) handles.push_back(value.id());
  return handles;
}

}  // namespace

int64_t ModelLowering::add_input(std::string name, const c10::IValue& type,
                                 std::optional<at::Tensor> weight, int64_t training, bool is_kept) {
  inputs_.push_back({std::move(name), std::move(weight).value_or(at::Tensor()),
                     static_cast<ModelInput::Training>(training), is_kept});
  return input(type).value();
}

int64_t ModelLowering::new_symbol(int64_t hint) {
  symbols_.emplace_back();
  return add_symbol(hint);
}

void ModelLowering::bind(int64_t symbol, int64_t handle, std::optional<int64_t> axis) {
  symbols_.at(symbol) = {handle, axis};
}

void ModelLowering::begin_op(int64_t number) {
  op_ = static_cast<OpIndex>(number);
  builder().use_origin(op_);
}

Values ModelLowering::lower(const aten_ops::Operator& op, aten_ops::Call& call) {
  builder().use_origin(op_);
  return aten_ops::find_form(op.name) != nullptr ? lower_whole(op, call) : op.rule(call);
}

std::optional<ModelLowering::Handles> ModelLowering::add_call(const std::string& name,
                                                              const c10::IValue& operands,
                                                              const c10::IValue& result_types) {
  if (auto handles = call(name, operands, result_types)) return handles;
  builder().use_origin(op_);
  Values tensors;
  for (const c10::IValue& operand : operands.toTupleRef().elements()) {
    if (const auto handle = handle_in(operand)) tensors.push_back(at(*handle));
  }
  const Values results = aten_ops::form_without_rule(name, tensors, parse_types(result_types));
  return results.empty() ? std::nullopt : std::optional(handles_of(results));
}

ModelLowering::Handles ModelLowering::add_node(const std::string& op,
                                               const c10::List<std::optional<int64_t>>& operands,
                                               const c10::IValue& result_types,
                                               const at::Tensor& proto) {
  OptionalValues values;
  for (const std::optional<int64_t> handle : operands)
    values.push_back(handle ? std::optional(at(*handle)) : std::nullopt);
  const TensorTypes results = parse_types(result_types);
  // This one is among the graph's own ops, so that a product of two weights is folded.
  if (op == "MatMul")
    return {builder().add(Op::MatMul, {values[0].value(), values[1].value()}, results[0]).id()};
  Attributes attributes{{kProto, std::string(bytes_in(proto))}};
  if (op.starts_with("Loop")) attributes.emplace_back(kSerial, int64_t{op_});
  return handles_of(onnx_node(builder(), op, values, results, std::move(attributes)));
}

int64_t ModelLowering::add_number(const c10::IValue& operand, const c10::IValue& type) {
  const auto [dtype, shape] = parse_type(type).value();
  const auto value = [&, dtype = dtype] {
    if (const auto handle = handle_in(operand)) return at(*handle);
    if (operand.isTuple()) return builder().size(parse_dim(operand));
    return builder().constant(
        dtype, operand.isDouble() ? Number(operand.toDouble()) : operand.toScalar().toLong());
  };
  return cast(reshape(value(), shape), dtype).id();
}

c10::IValue ModelLowering::write(std::vector<std::string> names, const Handles& outputs,
                                 const Handles& checks) try {
  Interface interface{.outputs = std::move(names), .checks = checks.size()};
  for (const int64_t handle : outputs) builder().output(at(handle));
  for (const int64_t handle : checks) builder().output(at(handle));
  for (const auto& [handle, axis] : symbols_) {
    interface.symbols.push_back({outputs.size() + checks.size() + interface.symbols.size(), axis});
    builder().output(at(handle));
  }
  const WrittenGraph written = write_model(finish(), inputs_, std::move(interface), options_);
  std::vector<c10::IValue> weights;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const auto& [name, weight, training, is_kept] = inputs_[i];
    if (weight.defined() && (is_kept || written.is_input_read[i]))
      weights.emplace_back(Tuple::create(name, weight, training == ModelInput::Training::Learned));
  }
  return Tuple::create(tensor_of_bytes(written.bytes), Tuple::create(std::move(weights)));
} catch (const Refusal& refusal) {
  return Tuple::create(int64_t{refusal.op}, std::string(refusal.what()));
}

TORCH_LIBRARY_FRAGMENT(torch_ort, m) {
  m.class_<ModelLowering>("ModelLowering")
      .def(torch::init<int64_t, bool>())
      .def("add_input", &ModelLowering::add_input)
      .def("add_symbol", &ModelLowering::new_symbol)
      .def("bind", &ModelLowering::bind)
      .def("begin_op", &ModelLowering::begin_op)
      .def("add_call", &ModelLowering::add_call)
      .def("add_node", &ModelLowering::add_node)
      .def("add_number", &ModelLowering::add_number)
      .def("write", &ModelLowering::write);
}

}  // namespace torch_ort::backend
