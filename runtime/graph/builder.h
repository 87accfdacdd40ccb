#pragma once

#include <deque>
#include <span>
#include <vector>

#include "runtime/graph/graph.h"

namespace torch_ort::graph {

class Builder;

// A value of a graph under construction. The functions in ops.h compute with these.
class Value {
 public:
  Value(Builder& builder, ValueId id) : builder_(&builder), id_(id) {}

  Builder& builder() const { return *builder_; }
  ValueId id() const { return id_; }
  const Node& node() const;
  Value input(size_t index) const { return {*builder_, node().inputs[index]}; }

  const TensorType& type() const { return node().type; }
  DType dtype() const { return type().dtype; }
  const Shape& shape() const { return type().shape; }
  int64_t rank() const { return std::ssize(shape()); }
  Dim numel() const { return product(shape()); }
  const Dim& size(int64_t axis) const { return shape().at(axis < 0 ? axis + rank() : axis); }

 private:
  Builder* builder_;
  ValueId id_;
};

using Values = std::vector<Value>;

class Builder {
 public:
  Builder() = default;
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;

  Value input(TensorType type);
  Value scalar(DType dtype);
  Value constant(DType dtype, Number number);
  Value size(const Dim& dim);
  void output(Value value) { graph_.outputs.push_back(value.id()); }
  int64_t add_check(Check check);
  size_t check_count() const { return graph_.checks.size(); }
  // For the nodes that are added from now on.
  void use_settings(MathSettings settings) { settings_ = settings; }
  void use_origin(OpIndex origin) { origin_ = origin; }

  // Adds a node, or returns a simpler value that is equal to it (simplify.h).
  Value add(Op op, const Values& inputs, TensorType type, Attributes attributes = {},
            std::vector<Shape> sizes = {});
  Value add(Node node, const Values& inputs);
  // Adds a node like `node`, on other inputs.
  Value copy(const Node& node, const Values& inputs);

  const Node& node(ValueId id) const { return nodes_[id]; }
  // Makes an output of each Guard that no output depends on.
  void keep_guards();
  Graph finish() &&;

 private:
  Value append(Node node);
  Value connect(Node node, const Values& inputs);

  std::deque<Node> nodes_;  // a deque, so that references to shapes outlive later additions
  Graph graph_;
  MathSettings settings_ = kSettingsAtRun;
  OpIndex origin_ = kNoOp;
};

inline const Node& Value::node() const { return builder_->node(id_); }

}  // namespace torch_ort::graph
