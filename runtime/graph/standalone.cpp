#include <algorithm>
#include <map>

#include "runtime/graph/model_writer.h"
#include "runtime/graph/serialize.h"

namespace torch_ort::graph {
namespace {

constexpr size_t kProtobufLimit = (size_t{1} << 31) - (size_t{1} << 24);  // with room for nodes

// Longer than any run of colons in the signature's names.
std::string separator_for(const Signature& signature) {
  std::string names;
  for (const Signature::Input& input : signature.inputs) names += input.name + " ";
  for (const std::string& output : signature.outputs) names += output + " ";
  std::string separator = ":";
  while (names.find(separator) != std::string::npos) separator += ":";
  return separator;
}

class StandaloneWriter : public ModelWriter {
 public:
  StandaloneWriter(const Graph& graph, const Signature& signature)
      : ModelWriter(graph, separator_for(signature)), signature_(signature) {}

  std::string write() && {
    set_opset(signature_.opset);
    auto input = signature_.inputs.begin();
    for (const auto* ids : {&graph().inputs, &graph().scalars}) {
      for (const ValueId id : *ids) {
        if (input == signature_.inputs.end()) {
          write_random(id);
        } else {
          write_input(*input++, id);
        }
      }
    }
    // ONNX has no assertion, but an index out of range is an error that names its node.
    for (const auto& [breach, message] : signature_.assumptions) {
      add_node("Gather", {size(0), size(breach)}, fresh_name()).set_name(message);
    }
    write_nodes();
    for (size_t i = 0; i < graph().outputs.size(); ++i) {
      const ValueId id = graph().outputs[i];
      add_node("Identity", {name_of_value(id)}, signature_.outputs[i]);
      describe(*proto().add_output(), signature_.outputs[i], graph()[id].type);
    }
    return bytes();
  }

 private:
  void describe_size(onnx::TensorShapeProto::Dimension& size, const Dim& dim) const override {
    if (dim.is_number()) size.set_dim_value(dim.number());
    if (dim.kind() == Dim::Kind::Symbol)
      size.set_dim_param(signature_.symbols[dim.symbol_index()].name);
  }

  void write_input(const Signature::Input& input, ValueId id) {
    const TensorType& type = graph()[id].type;
    add_node("Identity", {input.name}, name_of_value(id));
    if (!input.weight) {
      describe(*proto().add_input(), input.name, type);
      return;
    }
    weight_bytes_ += input.weight->size();
    if (weight_bytes_ > kProtobufLimit) {
      throw std::runtime_error("the weights exceed the 2 GB that one ONNX file can hold");
    }
    onnx::TensorProto& tensor = *proto().add_initializer();
    tensor.set_name(input.name);
    tensor.set_data_type(info(type.dtype).onnx_code);
    for (const int64_t size : to_ints(type.shape)) tensor.add_dims(size);
    tensor.set_raw_data(input.weight->data(), input.weight->size());
  }

  // ONNX Runtime has no RandomUniform from opset 22 on, so the bits are those of a dropout mask.
  void write_random(ValueId id) {
    const auto cast = [&](const std::string& name, DType dtype) {
      return compute("Cast", {name}, {{"to", int64_t{info(dtype).onnx_code}}});
    };
    Ints powers;
    for (int bit = 0; bit < 52; ++bit) powers.push_back(int64_t{1} << bit);
    const std::string places = cast(add_ints(powers, false), DType::Float64);
    const std::string half = compute("Reciprocal", {cast(add_ints({2}, true), DType::Float32)});
    const std::string mask = fresh_name();
    add_node("Dropout", {places, half, cast(add_ints({1}, true), DType::Bool)}, fresh_name())
        .add_output(mask);
    const std::string bits = compute("Mul", {places, cast(mask, DType::Float64)});
    const std::string drawn = compute("ReduceSum", {bits}, {{"keepdims", int64_t{0}}});
    add_node("Identity", {cast(drawn, graph()[id].type.dtype)}, name_of_value(id));
  }

  std::string compute(std::string_view op, const std::vector<std::string>& inputs,
                      const Attributes& attributes = {}) {
    std::string name = fresh_name();
    onnx::NodeProto& node = add_node(op, inputs, name);
    for (const auto& [key, value] : attributes) set_attribute(node, key, value);
    return name;
  }

  // A vector of one element.
  std::string size(const Dim& dim) {
    if (dim.is_number()) return add_ints({dim.number()}, false);
    if (dim.kind() == Dim::Kind::Symbol) {
      const auto& [name, input, axis] = signature_.symbols[dim.symbol_index()];
      std::string& known = symbols_[dim.symbol_index()];
      if (known.empty()) {
        known =
            compute("Shape", {signature_.inputs[input].name}, {{"start", axis}, {"end", axis + 1}});
      }
      return known;
    }
    const std::string a = size(dim.left());
    const std::string b = size(dim.right());
    switch (dim.kind()) {
      case Dim::Kind::Add: return compute("Add", {a, b});
      case Dim::Kind::Mul: return compute("Mul", {a, b});
      case Dim::Kind::Min: return compute("Min", {a, b});
      case Dim::Kind::Max: return compute("Max", {a, b});
      default: return compute("Div", {compute("Sub", {a, compute("Mod", {a, b})}), b});  // floors
    }
  }

  std::string sizes(const Shape& dims, bool as_scalar) override {
    if (std::all_of(dims.begin(), dims.end(), [](const Dim& dim) { return dim.is_number(); })) {
      return add_ints(to_ints(dims), as_scalar);
    }
    std::vector<std::string> parts;
    for (const Dim& dim : dims) parts.push_back(size(dim));
    return as_scalar ? compute("Squeeze", parts) : compute("Concat", parts, {{"axis", 0}});
  }

  const Signature& signature_;
  std::map<int64_t, std::string> symbols_;
  size_t weight_bytes_ = 0;
};

}  // namespace

std::string serialize_standalone(const Graph& graph, const Signature& signature) {
  return StandaloneWriter(graph, signature).write();
}

}  // namespace torch_ort::graph
