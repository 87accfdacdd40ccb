#pragma once

#include <onnx-ml.pb.h>

#include <string>
#include <vector>

#include "runtime/graph/serialize.h"

namespace torch_ort::graph {

// Writes the nodes of a graph as ONNX protobuf. A subclass decides what becomes of sizes.
class ModelWriter {
 public:
  explicit ModelWriter(const Graph& graph);
  ModelWriter(const ModelWriter&) = delete;
  ModelWriter& operator=(const ModelWriter&) = delete;
  virtual ~ModelWriter() = default;

 protected:
  // The name of an int64 vector that holds `dims`, or of a scalar that holds the only one.
  virtual std::string sizes(const Shape& dims, bool as_scalar) = 0;
  // Says what the model knows of a size of one of its inputs or outputs.
  virtual void describe_size(onnx::TensorShapeProto::Dimension& size, const Dim& dim) const;

  // Writes every node but the inputs and scalars, which the subclass declares under name_of_value.
  void write_nodes();
  void write_value(ValueId id);
  std::string name_of_value(ValueId id) const;
  std::string fresh_name();

  onnx::NodeProto& add_node(std::string_view op, const std::vector<std::string>& inputs,
                            const std::string& output);
  static void set_attribute(onnx::NodeProto& node, std::string_view name, const Attribute& value);
  std::string add_ints(const Ints& values, bool as_scalar);
  // Sets a value's name, dtype and rank, and returns its shape, with every size unknown.
  static onnx::TensorShapeProto& declare(onnx::ValueInfoProto& value, const std::string& name,
                                         DType dtype, size_t rank);
  void describe(onnx::ValueInfoProto& value, const std::string& name, const TensorType& type) const;

  // Declares an input as an initializer with external data. Its views get constant sizes.
  void freeze(ValueId input);

  const Graph& graph() const { return graph_; }
  onnx::GraphProto& proto() { return *model_.mutable_graph(); }
  std::string bytes() const { return model_.SerializeAsString(); }

 private:
  void write_constant(const Node& node, const std::string& name);
  void write_wide_expand(const Node& node, const std::string& name);
  void write_node(ValueId id);

  const Graph& graph_;
  onnx::ModelProto model_;
  std::vector<bool> frozen_;
  int64_t names_ = 0;
};

}  // namespace torch_ort::graph
