#include "runtime/export/scopes.h"

#include <fmt/format.h>

#include <algorithm>

#include "runtime/export/onnx_node.h"

namespace torch_ort::runtime::exporting {
namespace {

using Strings = std::vector<std::string>;

struct ValueType {
  int64_t dtype;
  int64_t rank;
};

// Takes the two attributes off an If or a Loop.
std::vector<ValueType> take_types(onnx::NodeProto& node) {
  std::vector<ValueType> types(node.output_size());
  for (const onnx::AttributeProto& attribute : node.attribute()) {
    for (int i = 0; i < attribute.ints_size(); ++i)
      (attribute.name() == kDtypes ? types[i].dtype : types[i].rank) = attribute.ints(i);
  }
  node.clear_attribute();
  return types;
}

void declare(onnx::ValueInfoProto& value, const std::string& name, ValueType type) {
  value.set_name(name);
  onnx::TypeProto::Tensor& tensor = *value.mutable_type()->mutable_tensor_type();
  tensor.set_elem_type(static_cast<int32_t>(type.dtype));
  onnx::TensorShapeProto& shape = *tensor.mutable_shape();
  for (int64_t axis = 0; axis < type.rank; ++axis) shape.add_dim();
}

Names joined(Names names, std::span<const std::string> more) {
  names.insert(more.begin(), more.end());
  return names;
}

void remove_all(NodeProtos& nodes, const NodeProtos& unwanted) {
  const std::set<const onnx::NodeProto*> set(unwanted.begin(), unwanted.end());
  std::erase_if(nodes, [&](const onnx::NodeProto* node) { return set.contains(node); });
}

// Writes the nodes of one graph, from the last to the first.
class Scope {
 public:
  // `serial` numbers the names that all the scopes of a model make up.
  Scope(NodeProtos nodes, Names roots, int64_t& serial)
      : pending_(std::move(nodes)), wanted_(std::move(roots)), serial_(serial) {}

  void write(onnx::GraphProto& graph) && {
    NodeProtos written;
    while (!pending_.empty()) {
      onnx::NodeProto& node = *written.emplace_back(pending_.back());
      pending_.pop_back();
      const Strings inputs(node.input().begin(), node.input().end());
      if (node.op_type() == "If") nest_branches(node, inputs);
      if (node.op_type() == "Loop") nest_body(node, inputs);
      wanted_.insert(inputs.begin(), inputs.end());
      wanted_.insert(node.input().begin(), node.input().end());
    }
    for (auto node = written.rbegin(); node != written.rend(); ++node) *graph.add_node() = **node;
  }

 private:
  std::string fresh_name() { return fmt::format("scope:{}", serial_++); }

  void nest_branches(onnx::NodeProto& node, std::span<const std::string> inputs) {
    const std::vector<ValueType> types = take_types(node);
    const auto results = [&](size_t side) {
      return inputs.subspan(1 + side * types.size(), types.size());
    };
    for (const size_t side : {0, 1}) {
      NodeProtos inside = needed(pending_, joined({}, results(side)));
      remove_all(inside,
                 needed(pending_, joined(joined(wanted_, inputs.first(1)), results(1 - side))));
      add_subgraph(node, side == 0 ? "then_branch" : "else_branch", inside, results(side), types);
    }
    node.clear_input();
    node.add_input(inputs[0]);
  }

  void nest_body(onnx::NodeProto& node, std::span<const std::string> inputs) {
    const ValueType flag{onnx::TensorProto::BOOL, 0};
    std::vector<ValueType> types = take_types(node);
    const auto variables = inputs.subspan(2, types.size());
    Strings results{inputs[1]};
    results.insert(results.end(), inputs.end() - std::ssize(types), inputs.end());
    node.clear_input();
    node.add_input("");
    node.add_input(inputs[0]);
    NodeProtos declarations;
    auto body_start = pending_.begin();
    for (const std::string& variable : variables) {
      const auto found = std::ranges::find_if(
          pending_, [&](const onnx::NodeProto* each) { return each->output(0) == variable; });
      if (found ==
          pending_.end()) {  // a tensor with no elements, which the builder made a constant
        node.add_input(variable);
        continue;
      }
      const bool is_declared = (*found)->op_type() == "LoopVariable";
      node.add_input(is_declared ? (*found)->input(0) : variable);
      if (!is_declared) continue;
      declarations.push_back(*found);
      body_start = std::max(body_start, found + 1);
    }
    // What came before the loop stays there: it may be costly, or random.
    NodeProtos inside = needed({body_start, pending_.end()}, joined({}, results));
    remove_all(inside, needed(pending_, joined(wanted_, inputs.first(1))));
    remove_all(pending_, declarations);
    types.insert(types.begin(), flag);
    onnx::GraphProto& body = add_subgraph(node, "body", inside, results, types);
    declare(*body.add_input(), fresh_name(), {onnx::TensorProto::INT64, 0});
    declare(*body.add_input(), fresh_name(), flag);
    for (int i = 0; i < std::ssize(variables); ++i) {
      const bool is_declared = node.input(i + 2) != variables[i];
      declare(*body.add_input(), is_declared ? variables[i] : fresh_name(), types[i + 1]);
    }
  }

  // Moves the nodes from this scope into a new attribute of `owner`.
  onnx::GraphProto& add_subgraph(onnx::NodeProto& owner, const char* name, const NodeProtos& nodes,
                                 std::span<const std::string> results,
                                 const std::vector<ValueType>& types) {
    remove_all(pending_, nodes);
    for (const onnx::NodeProto* node : nodes)
      wanted_.insert(node->input().begin(), node->input().end());
    onnx::AttributeProto& attribute = *owner.add_attribute();
    attribute.set_name(name);
    attribute.set_type(onnx::AttributeProto::GRAPH);
    onnx::GraphProto& graph = *attribute.mutable_g();
    graph.set_name(fresh_name());
    Scope(nodes, joined({}, results), serial_).write(graph);
    // A subgraph must compute each of its outputs itself.
    for (size_t i = 0; i < results.size(); ++i) {
      onnx::NodeProto& copy = *graph.add_node();
      copy.set_op_type("Identity");
      copy.add_input(results[i]);
      copy.add_output(fresh_name());
      declare(*graph.add_output(), copy.output(0), types[i]);
    }
    return graph;
  }

  NodeProtos pending_;
  Names wanted_;  // by the nodes that have been written
  int64_t& serial_;
};

}  // namespace

void nest_scopes(onnx::GraphProto& graph, const Names& roots) {
  google::protobuf::RepeatedPtrField<onnx::NodeProto> flat;
  flat.Swap(graph.mutable_node());
  int64_t serial = 0;
  Scope({flat.pointer_begin(), flat.pointer_end()}, roots, serial).write(graph);
}

}  // namespace torch_ort::runtime::exporting
