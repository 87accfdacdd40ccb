#include <fmt/format.h>

#include "runtime/graph/model_writer.h"
#include "runtime/graph/serialize.h"

namespace torch_ort::graph {
namespace {

class StandaloneWriter : public ModelWriter {
 public:
  using ModelWriter::ModelWriter;

  std::string write() && {
    for (size_t i = 0; i < graph().inputs.size(); ++i)
      write_input(fmt::format("input_{}", i), graph().inputs[i]);
    for (size_t i = 0; i < graph().scalars.size(); ++i)
      write_input(fmt::format("scalar_{}", i), graph().scalars[i]);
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
    size.set_dim_value(dim.number());
  }

  void write_input(const std::string& name, ValueId id) {
    add_node("Identity", {name}, name_of_value(id));
    describe(*proto().add_input(), name, graph()[id].type);
  }

  std::string sizes(const Shape& dims, bool as_scalar) override {
    return add_ints(to_ints(dims), as_scalar);
  }
};

}  // namespace

std::string serialize_standalone(const Graph& graph) { return StandaloneWriter(graph).write(); }

}  // namespace torch_ort::graph
