#include "runtime/export/protos.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

namespace torch_ort::runtime::exporting {
namespace {

// Two of these nodes differ, even on the same operands.
bool is_unrepeatable(const std::string& op) {
  return op == "Dropout" || op.starts_with("Random") || op.starts_with("Loop");
}

// Equal for two nodes that compute the same.
std::string key_of(onnx::NodeProto node) {
  for (std::string& output : *node.mutable_output()) output.clear();
  return node.SerializeAsString();
}

std::string key_of(onnx::TensorProto tensor) {
  tensor.clear_name();
  return tensor.SerializeAsString();
}

class Namer {
 public:
  Namer(Renaming given, Names taken) : names_(std::move(given)), taken_(std::move(taken)) {}

  void name_all(onnx::GraphProto& graph) {
    for (onnx::TensorProto& tensor : *graph.mutable_initializer())
      rename(*tensor.mutable_name(), "constant");
    for (onnx::ValueInfoProto& input : *graph.mutable_input())
      rename(*input.mutable_name(), "variable");
    for (onnx::NodeProto& node : *graph.mutable_node()) name_all(node);
    for (onnx::ValueInfoProto& output : *graph.mutable_output()) rename(*output.mutable_name(), "");
  }

 private:
  void name_all(onnx::NodeProto& node) {
    std::string stem = node.op_type();
    std::ranges::transform(stem, stem.begin(), [](char c) { return std::tolower(c); });
    for (std::string& input : *node.mutable_input()) {
      if (!input.empty()) input = names_.at(input);
    }
    for (onnx::AttributeProto& attribute : *node.mutable_attribute()) {
      if (attribute.has_g()) name_all(*attribute.mutable_g());
    }
    for (std::string& output : *node.mutable_output()) rename(output, stem);
    if (node.name().empty()) node.set_name("/" + node.output(0));
  }

  void rename(std::string& value, const std::string& stem) {
    std::string& name = names_[value];
    while (name.empty()) {
      std::string candidate = fmt::format("{}:{}", stem, count_++);
      if (!taken_.contains(candidate)) name = std::move(candidate);
    }
    value = name;
  }

  Renaming names_;
  Names taken_;
  int64_t count_ = 0;
};

}  // namespace

NodeProtos needed(std::span<onnx::NodeProto* const> nodes, Names values) {
  NodeProtos found;
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    const auto is_wanted = [&](const std::string& output) { return values.contains(output); };
    if (std::ranges::none_of((*node)->output(), is_wanted)) continue;
    found.push_back(*node);
    values.insert((*node)->input().begin(), (*node)->input().end());
  }
  std::ranges::reverse(found);
  return found;
}

void remove_redundancy(onnx::GraphProto& graph, std::vector<std::string>& roots) {
  Renaming twins;
  const auto follow = [&](std::string& name) {
    if (const auto twin = twins.find(name); twin != twins.end()) name = twin->second;
  };
  Renaming constants;
  for (const onnx::TensorProto& tensor : graph.initializer())
    twins[tensor.name()] = constants.try_emplace(key_of(tensor), tensor.name()).first->second;
  std::map<std::string, const onnx::NodeProto*> firsts;
  NodeProtos nodes;
  for (onnx::NodeProto& node : *graph.mutable_node()) {
    std::ranges::for_each(*node.mutable_input(), follow);
    nodes.push_back(&node);
    if (node.op_type() == "Identity") {
      twins[node.output(0)] = node.input(0);
    } else if (!is_unrepeatable(node.op_type())) {
      const onnx::NodeProto* first = firsts.try_emplace(key_of(node), &node).first->second;
      for (int i = 0; i < node.output_size(); ++i) twins[node.output(i)] = first->output(i);
    }
  }
  std::ranges::for_each(roots, follow);

  onnx::GraphProto kept;
  Names read(roots.begin(), roots.end());
  for (onnx::NodeProto* node : needed(nodes, read)) {
    read.insert(node->input().begin(), node->input().end());
    *kept.add_node() = std::move(*node);
  }
  for (onnx::TensorProto& tensor : *graph.mutable_initializer()) {
    if (read.contains(tensor.name())) *kept.add_initializer() = std::move(tensor);
  }
  graph.mutable_node()->Swap(kept.mutable_node());
  graph.mutable_initializer()->Swap(kept.mutable_initializer());
}

void name_values(onnx::GraphProto& graph, Renaming given, Names taken) {
  Namer(std::move(given), std::move(taken)).name_all(graph);
}

}  // namespace torch_ort::runtime::exporting
