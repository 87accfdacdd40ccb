#include "runtime/graph/serialize.h"

#include <set>

#include "runtime/graph/model_writer.h"

namespace torch_ort::graph {
namespace {

class SessionWriter : public ModelWriter {
 public:
  SessionWriter(const Graph& graph, Sizes sizes) : ModelWriter(graph), sizes_(sizes) {}

  SessionModel write(const std::vector<size_t>& frozen) && {
    std::vector<ValueId> inputs = graph().inputs;
    for (const size_t index : frozen) {
      const ValueId id = graph().inputs[index];
      freeze(id);
      model_.frozen_names.push_back(name_of_value(id));
      std::erase(inputs, id);
    }
    inputs.insert(inputs.end(), graph().scalars.begin(), graph().scalars.end());
    for (const ValueId id : inputs)
      describe(add_input(name_of_value(id)), name_of_value(id), graph()[id].type);
    write_nodes();
    std::set<ValueId> returned;
    for (const ValueId id : graph().outputs) {
      // A copy is needed only of a value that is not computed, or that is another output too.
      const bool is_own = kind_of(graph()[id].op) != OpKind::Leaf && returned.insert(id).second;
      const std::string& name =
          model_.output_names.emplace_back(is_own ? name_of_value(id) : fresh_name());
      if (!is_own) add_node("Identity", {name_of_value(id)}, name);
      describe(*proto().add_output(), name, graph()[id].type);
    }
    model_.bytes = bytes();
    return std::move(model_);
  }

 private:
  onnx::ValueInfoProto& add_input(const std::string& name) {
    model_.input_names.push_back(name);
    return *proto().add_input();
  }

  void describe_size(onnx::TensorShapeProto::Dimension& size, const Dim& dim) const override {
    if (sizes_ == Sizes::Constants) size.set_dim_value(dim.number());
  }

  std::string sizes(const Shape& dims, bool as_scalar) override {
    if (dims.empty() || sizes_ == Sizes::Constants) return add_ints(to_ints(dims), as_scalar);
    std::string name = fresh_name();
    onnx::TensorShapeProto& shape = declare(add_input(name), name, DType::Int64, 0);
    if (!as_scalar) shape.add_dim()->set_dim_value(std::ssize(dims));
    model_.sizes.push_back({to_ints(dims), as_scalar});
    return name;
  }

  Sizes sizes_;
  SessionModel model_;
};

}  // namespace

SessionModel serialize_for_session(const Graph& graph, Sizes sizes,
                                   const std::vector<size_t>& frozen) {
  return SessionWriter(graph, sizes).write(frozen);
}

}  // namespace torch_ort::graph
