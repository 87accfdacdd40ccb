#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "runtime/graph/model_writer.h"
#include "runtime/graph/serialize.h"

namespace torch_ort::graph {
namespace {

class StandaloneWriter : public ModelWriter {
 public:
  using ModelWriter::ModelWriter;

  std::string write(Scalars scalars) && {
    for (size_t i = 0; i < graph().inputs.size(); ++i)
      write_input(fmt::format("input_{}", i), graph().inputs[i]);
    for (size_t i = 0; i < graph().scalars.size(); ++i) {
      if (scalars == Scalars::Random) {
        write_random(graph().scalars[i]);
      } else {
        write_input(fmt::format("scalar_{}", i), graph().scalars[i]);
      }
    }
    write_nodes();
    for (size_t i = 0; i < graph().outputs.size(); ++i) {
      const ValueId id = graph().outputs[i];
      const std::string name = fmt::format("output_{}", i);
      add_node("Identity", {name_of_value(id)}, name);
      describe(*proto().add_output(), name, graph()[id].type);
    }
    return bytes();
  }

 private:
  void describe_size(onnx::TensorShapeProto::Dimension& size, const Dim& dim) const override {
    if (dim.is_number()) size.set_dim_value(dim.number());
  }

  void write_input(const std::string& name, ValueId id) {
    add_node("Identity", {name}, name_of_value(id));
    describe(*proto().add_input(), name, graph()[id].type);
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
      std::string name = fmt::format("symbol_{}", dim.symbol_index());
      if (symbols_.insert(name).second)
        declare(*proto().add_input(), name, DType::Int64, 0).add_dim()->set_dim_value(1);
      return name;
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

  std::set<std::string> symbols_;
};

}  // namespace

std::string serialize_standalone(const Graph& graph, Scalars scalars) {
  return StandaloneWriter(graph).write(scalars);
}

}  // namespace torch_ort::graph
