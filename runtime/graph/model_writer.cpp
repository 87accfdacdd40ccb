#include "runtime/graph/model_writer.h"

#include <fmt/format.h>

namespace torch_ort::graph {
namespace {

constexpr int64_t kIrVersion = 10;

Shape slice_ends(const Node& node) {
  const Shape& starts = node.sizes[0];
  const Shape& steps = node.sizes[1];
  Shape ends;
  for (size_t axis = 0; axis < starts.size(); ++axis) {
    ends.push_back(starts[axis] + (node.type.shape[axis] - 1) * steps[axis] + 1);
  }
  return ends;
}

}  // namespace

ModelWriter::ModelWriter(const Graph& graph) : graph_(graph), frozen_(graph.size()) {
  model_.set_ir_version(kIrVersion);
  model_.set_producer_name("torch_ort");
  model_.add_opset_import()->set_version(kOpset);
  proto().set_name("torch_ort");
}

std::string ModelWriter::name_of_value(ValueId id) const { return fmt::format("value:{}", id); }

std::string ModelWriter::fresh_name() { return fmt::format("extra:{}", names_++); }

onnx::NodeProto& ModelWriter::add_node(std::string_view op, const std::vector<std::string>& inputs,
                                       const std::string& output) {
  onnx::NodeProto& node = *proto().add_node();
  node.set_op_type(std::string(op));
  for (const std::string& input : inputs) node.add_input(input);
  node.add_output(output);
  return node;
}

void ModelWriter::set_attribute(onnx::NodeProto& node, std::string_view name,
                                const Attribute& value) {
  onnx::AttributeProto& attribute = *node.add_attribute();
  attribute.set_name(std::string(name));
  if (const auto* integer = std::get_if<int64_t>(&value)) {
    attribute.set_type(onnx::AttributeProto::INT);
    attribute.set_i(*integer);
  } else if (const auto* real = std::get_if<double>(&value)) {
    attribute.set_type(onnx::AttributeProto::FLOAT);
    attribute.set_f(static_cast<float>(*real));
  } else if (const auto* text = std::get_if<std::string>(&value)) {
    attribute.set_type(onnx::AttributeProto::STRING);
    attribute.set_s(*text);
  } else {
    attribute.set_type(onnx::AttributeProto::INTS);
    for (const int64_t item : std::get<Ints>(value)) attribute.add_ints(item);
  }
}

std::string ModelWriter::add_ints(const Ints& values, bool as_scalar) {
  onnx::TensorProto& tensor = *proto().add_initializer();
  tensor.set_name(fresh_name());
  tensor.set_data_type(onnx::TensorProto::INT64);
  if (!as_scalar) tensor.add_dims(std::ssize(values));
  for (const int64_t value : values) tensor.add_int64_data(value);
  return tensor.name();
}

onnx::TensorShapeProto& ModelWriter::declare(onnx::ValueInfoProto& value, const std::string& name,
                                             DType dtype, size_t rank) {
  value.set_name(name);
  onnx::TypeProto::Tensor& type = *value.mutable_type()->mutable_tensor_type();
  type.set_elem_type(info(dtype).onnx_code);
  onnx::TensorShapeProto& shape = *type.mutable_shape();
  for (size_t axis = 0; axis < rank; ++axis) shape.add_dim();
  return shape;
}

void ModelWriter::describe(onnx::ValueInfoProto& value, const std::string& name,
                           const TensorType& type) const {
  onnx::TensorShapeProto& shape = declare(value, name, type.dtype, type.shape.size());
  for (int axis = 0; axis < shape.dim_size(); ++axis)
    describe_size(*shape.mutable_dim(axis), type.shape[axis]);
}

void ModelWriter::describe_size(onnx::TensorShapeProto::Dimension& size, const Dim& dim) const {
  size.set_dim_value(dim.number());
}

void ModelWriter::freeze(ValueId input) {
  frozen_[input] = true;
  onnx::TensorProto& tensor = *proto().add_initializer();
  tensor.set_name(name_of_value(input));
  tensor.set_data_type(info(graph_[input].type.dtype).onnx_code);
  for (const int64_t size : to_ints(graph_[input].type.shape)) tensor.add_dims(size);
  tensor.set_data_location(onnx::TensorProto::EXTERNAL);
  onnx::StringStringEntryProto& location = *tensor.add_external_data();
  location.set_key("location");
  location.set_value("memory");
}

void ModelWriter::write_constant(const Node& node, const std::string& name) {
  const DType dtype = node.type.dtype;
  const DType stored = is_narrow_float(dtype) ? DType::Float32 : dtype;
  onnx::TensorProto& tensor = *proto().add_initializer();
  tensor.set_name(stored == dtype ? name : fresh_name());
  tensor.set_data_type(info(stored).onnx_code);
  if (stored == DType::Float64) {
    tensor.add_double_data(node.attribute<double>("value"));
  } else if (stored == DType::Float32) {
    tensor.add_float_data(static_cast<float>(node.attribute<double>("value")));
  } else if (stored == DType::Int64) {
    tensor.add_int64_data(node.attribute<int64_t>("value"));
  } else {
    tensor.add_int32_data(static_cast<int32_t>(node.attribute<int64_t>("value")));
  }
  if (stored != dtype) {
    set_attribute(add_node("Cast", {tensor.name()}, name), "to", info(dtype).onnx_code);
  }
}

// ONNX Runtime cannot expand bfloat16 or float8. No rewrite can mend that for an empty tensor,
// which the builder always makes in this way.
void ModelWriter::write_wide_expand(const Node& node, const std::string& name) {
  const std::string wide = fresh_name();
  const std::string expanded = fresh_name();
  set_attribute(add_node("Cast", {name_of_value(node.inputs[0])}, wide), "to",
                info(DType::Float32).onnx_code);
  add_node("Expand", {wide, sizes(node.type.shape, false)}, expanded);
  set_attribute(add_node("Cast", {expanded}, name), "to", info(node.type.dtype).onnx_code);
}

// Turns sizes, and the attributes that ONNX wants as tensors, into inputs.
void ModelWriter::write_node(ValueId id) {
  const Node& node = graph_[id];
  const std::string name = name_of_value(id);
  frozen_[id] = kind_of(node.op) == OpKind::View && frozen_[node.inputs[0]];
  std::vector<std::string> inputs;
  for (const ValueId input : node.inputs) inputs.push_back(name_of_value(input));
  Attributes attributes = node.attributes;
  switch (node.op) {
    case Op::Cast:
      attributes = {{"to", info(node.type.dtype).onnx_code}};
      if (is_float8(node.type.dtype)) attributes.emplace_back("saturate", 0);
      break;
    case Op::Reshape: attributes = {{"allowzero", 1}}; [[fallthrough]];
    case Op::Expand:
      inputs.push_back(frozen_[id] ? add_ints(to_ints(node.type.shape), false)
                                   : sizes(node.type.shape, false));
      break;
    case Op::Slice:
      inputs.insert(inputs.end(), {sizes(node.sizes[0], false), sizes(slice_ends(node), false),
                                   add_ints(axis_range(0, std::ssize(node.type.shape)), false),
                                   sizes(node.sizes[1], false)});
      break;
    case Op::Range:
      inputs = {add_ints({0}, true), sizes(node.type.shape, true), add_ints({1}, true)};
      break;
    case Op::ArgMax:
    case Op::ArgMin: attributes = {{"axis", node.attribute<Ints>("axes").front()}}; break;
    case Op::ReduceSum:
    case Op::ReduceProd:
    case Op::ReduceMax:
    case Op::ReduceMin:
      inputs.push_back(add_ints(node.attribute<Ints>("axes"), false));
      attributes.clear();
      break;
    case Op::TopK:
      inputs.push_back(sizes({node.type.shape[node.attribute<int64_t>("axis")]}, false));
      break;
    case Op::CumSum:
      inputs.push_back(add_ints({node.attribute<int64_t>("axis")}, true));
      attributes.clear();
      break;
    default: ensure(kind_of(node.op) != OpKind::Function && node.op != Op::Guard, "not an ONNX op");
  }
  // The first result of TopK is the values.
  const bool is_second = node.op == Op::TopK;
  onnx::NodeProto& written = add_node(name_of(node.op), inputs, is_second ? fresh_name() : name);
  if (is_second) written.add_output(name);
  for (const auto& [key, value] : attributes) set_attribute(written, key, value);
}

void ModelWriter::write_value(ValueId id) {
  const Node& node = graph_[id];
  if (node.op == Op::Constant) {
    write_constant(node, name_of_value(id));
  } else if (node.op == Op::Expand &&
             (node.type.dtype == DType::BFloat16 || is_float8(node.type.dtype))) {
    write_wide_expand(node, name_of_value(id));
  } else if (node.op == Op::Size) {
    add_node("Identity", {sizes(node.sizes[0], true)}, name_of_value(id));
  } else if (kind_of(node.op) != OpKind::Leaf) {
    write_node(id);
  }
}

void ModelWriter::write_nodes() {
  for (ValueId id = 0; id < graph_.size(); ++id) write_value(id);
}

}  // namespace torch_ort::graph
