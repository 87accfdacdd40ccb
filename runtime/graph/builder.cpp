#include "runtime/graph/builder.h"

#include <iterator>

#include "runtime/graph/simplify.h"

namespace torch_ort::graph {

Value Builder::append(Node node) {
  nodes_.push_back(std::move(node));
  return {*this, static_cast<ValueId>(nodes_.size() - 1)};
}

Value Builder::input(TensorType type) {
  const Value value = append({.op = Op::Input, .type = std::move(type)});
  graph_.inputs.push_back(value.id());
  return value;
}

Value Builder::scalar(DType dtype) {
  ensure(dtype == DType::Int64 || dtype == DType::Float64, "a scalar is 64 bits wide");
  const Value value = append({.op = Op::Scalar, .type = {dtype, {}}});
  graph_.scalars.push_back(value.id());
  return value;
}

Value Builder::constant(DType dtype, Number number) {
  const auto convert = [dtype](auto value) -> Attribute {
    if (is_floating(dtype)) return static_cast<double>(value);
    return dtype == DType::Bool ? int64_t{value != 0} : static_cast<int64_t>(value);
  };
  return append({.op = Op::Constant,
                 .type = {dtype, {}},
                 .attributes = {{"value", std::visit(convert, number)}}});
}

Value Builder::size(const Dim& dim) {
  return append({.op = Op::Size, .type = {DType::Int64, {}}, .sizes = {{dim}}});
}

int64_t Builder::add_check(Check check) {
  graph_.checks.push_back(std::move(check));
  return std::ssize(graph_.checks) - 1;
}

Value Builder::connect(Node node, const Values& inputs) {
  node.inputs.reserve(inputs.size());
  for (const Value input : inputs) node.inputs.push_back(input.id());
  if (const auto simpler = simplify(*this, node, inputs)) return *simpler;
  return append(std::move(node));
}

Value Builder::add(Op op, const Values& inputs, TensorType type, Attributes attributes,
                   std::vector<Shape> sizes) {
  return add({op, {}, std::move(type), std::move(attributes), std::move(sizes)}, inputs);
}

Value Builder::add(Node node, const Values& inputs) {
  node.settings = settings_;
  node.origin = origin_;
  return connect(std::move(node), inputs);
}

Value Builder::copy(const Node& node, const Values& inputs) {
  return connect(
      {node.op, {}, node.type, node.attributes, node.sizes, node.settings, node.origin, node.call},
      inputs);
}

void Builder::keep_guards() {
  if (graph_.checks.empty()) return;
  std::vector<bool> live(nodes_.size());
  for (const ValueId id : graph_.outputs) live[id] = true;
  for (auto id = static_cast<ValueId>(nodes_.size()) - 1; id >= 0; --id) {
    if (!live[id] && nodes_[id].op != Op::Guard) continue;
    if (!live[id]) graph_.outputs.push_back(id);
    for (const ValueId input : nodes_[id].inputs) live[input] = true;
  }
}

Graph Builder::finish() && {
  graph_.nodes.assign(std::make_move_iterator(nodes_.begin()),
                      std::make_move_iterator(nodes_.end()));
  prune(graph_);
  return std::move(graph_);
}

}  // namespace torch_ort::graph
