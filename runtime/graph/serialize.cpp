#include "runtime/graph/serialize.h"

#include <set>

#include "runtime/graph/model_writer.h"

namespace torch_ort::graph {
namespace {

class SizeFreeWriter : public ModelWriter {
 public:
  using ModelWriter::ModelWriter;

  SizeFreeModel write(const std::vector<CustomNode>& custom, const std::vector<size_t>& frozen) && {
    std::vector<ValueId> inputs = graph().inputs;
    for (const size_t index : frozen) {
      const ValueId id = graph().inputs[index];
      freeze(id);
      model_.frozen_names.push_back(name_of_value(id));
      std::erase(inputs, id);
    }
    inputs.insert(inputs.end(), graph().scalars.begin(), graph().scalars.end());
    for (const ValueId id : inputs)
      add_input(name_of_value(id), graph()[id].type.dtype, graph()[id].type.shape.size());
    write_nodes(custom);
    std::set<ValueId> returned;
    for (const ValueId id : graph().outputs) {
      // A copy is needed only of a value that is not computed, or that is another output too.
      const bool is_own = kind_of(graph()[id].op) != OpKind::Leaf && returned.insert(id).second;
      const std::string& name =
          model_.output_names.emplace_back(is_own ? name_of_value(id) : fresh_name());
      if (!is_own) add_node("Identity", {name_of_value(id)}, name);
      declare(*proto().add_output(), name, graph()[id].type.dtype, graph()[id].type.shape.size());
    }
    model_.bytes = bytes();
    return std::move(model_);
  }

 private:
  onnx::TensorShapeProto& add_input(const std::string& name, DType dtype, size_t rank) {
    model_.input_names.push_back(name);
    return declare(*proto().add_input(), name, dtype, rank);
  }

  std::string sizes(const Shape& dims, bool as_scalar) override {
    if (dims.empty()) return add_ints({}, false);
    std::string name = fresh_name();
    onnx::TensorShapeProto& shape = add_input(name, DType::Int64, 0);
    if (!as_scalar) shape.add_dim()->set_dim_value(std::ssize(dims));
    model_.sizes.push_back({to_ints(dims), as_scalar});
    return name;
  }

  SizeFreeModel model_;
};

}  // namespace

SizeFreeModel serialize_without_sizes(const Graph& graph, const std::vector<CustomNode>& custom,
                                      const std::vector<size_t>& frozen) {
  return SizeFreeWriter(graph).write(custom, frozen);
}

}  // namespace torch_ort::graph
