#include "runtime/export/onnx_node.h"

#include "runtime/graph/functions.h"

namespace torch_ort::runtime::exporting {

using namespace graph;

Values onnx_node(Builder& g, std::string op, const OptionalValues& operands,
                 const TensorTypes& results, Attributes attributes) {
  Values inputs;
  Ints absent;
  for (int64_t position = 0; position < std::ssize(operands); ++position) {
    if (const auto& operand = operands[position]) {
      inputs.push_back(*operand);
    } else {
      absent.push_back(position);
    }
  }
  const bool is_control_flow = op == "If" || op == "Loop";
  attributes.insert(attributes.end(), {{kOpType, std::move(op)}, {kAbsent, std::move(absent)}});
  if (results.size() == 1 && !is_control_flow)
    return {g.add(Op::Onnx, inputs, results[0], std::move(attributes))};

  // The builder replaces an empty value with zeros, so the node itself is none of the results.
  Ints dtypes;
  Ints ranks;
  for (const auto& [dtype, shape] : results) {
    dtypes.push_back(info(dtype).onnx_code);
    ranks.push_back(std::ssize(shape));
  }
  attributes.insert(attributes.end(), {{kDtypes, std::move(dtypes)}, {kRanks, std::move(ranks)}});
  const Value node = g.add(Op::Onnx, inputs, {}, std::move(attributes));
  Values values;
  for (const TensorType& type : results) values.push_back(extra(node, std::ssize(values), type));
  return values;
}

Value size_vector(Builder& g, Shape sizes) {
  const TensorType type{DType::Int64, {std::ssize(sizes)}};
  return g.add(Op::Onnx, {}, type, {{kOpType, std::string(kSizes)}}, {std::move(sizes)});
}

std::string_view op_type(const Node& node) {
  if (node.op != Op::Onnx) return name_of(node.op);
  return node.attribute<std::string>(kOpType);
}

std::optional<double> literal_of(Value x) {
  if (x.node().op != Op::Constant) return std::nullopt;
  return std::visit([](auto number) { return static_cast<double>(number); }, x.node().literal());
}

}  // namespace torch_ort::runtime::exporting
