#include "runtime/export/file_writer.h"

#include <fmt/format.h>

#include <algorithm>

#include "runtime/export/onnx_node.h"
#include "runtime/export/scopes.h"
#include "runtime/graph/model_writer.h"

namespace torch_ort::runtime::exporting {
namespace {

using namespace graph;
using Strings = std::vector<std::string>;

// The axes of size 1 that `longer` has besides the axes of `shorter`, if it has no others.
std::optional<Ints> added_axes(const Shape& shorter, const Shape& longer) {
  Ints added;
  auto next = shorter.begin();
  for (int64_t axis = 0; axis < std::ssize(longer); ++axis) {
    if (next != shorter.end() && *next == longer[axis]) {
      ++next;
    } else if (longer[axis] == 1) {
      added.push_back(axis);
    } else {
      return std::nullopt;
    }
  }
  return next == shorter.end() ? std::optional(added) : std::nullopt;
}

// A Reshape infers one size that is given as -1, and copies its input's where it is given 0. A -1
// beside such a 0 could not be inferred for an empty tensor.
std::optional<Ints> constant_target(const Shape& from, const Shape& to) {
  const bool infers = std::ranges::count(to, false, &Dim::is_number) == 1;
  Ints target;
  for (size_t axis = 0; axis < to.size(); ++axis) {
    if (to[axis].is_number()) {
      target.push_back(to[axis].number());
    } else if (infers || (axis < from.size() && from[axis] == to[axis])) {
      target.push_back(infers ? -1 : 0);
    } else {
      return std::nullopt;
    }
  }
  return target;
}

class FileWriter final : public ModelWriter {
 public:
  FileWriter(const Graph& graph, const Interface& interface, SizeAlgebra& algebra)
      : ModelWriter(graph), interface_(interface), algebra_(algebra) {}

  WrittenGraph write() && {
    for (ValueId id = 0; id < graph().size(); ++id) {
      if (const auto name = written_for_files(id)) {
        add_node("Identity", {*name}, name_of_value(id));
      } else {
        write_value(id);
      }
    }
    Strings roots;
    for (size_t i = 0; i < interface_.outputs.size() + interface_.checks; ++i)
      roots.push_back(name_of_value(graph().outputs[i]));
    remove_redundancy(proto(), roots);
    Renaming names = name_interface(roots);
    std::vector<bool> is_read = find_read_inputs();
    nest_scopes(proto(), {roots.begin(), roots.end()});
    Names taken(interface_.inputs.begin(), interface_.inputs.end());
    taken.insert(interface_.outputs.begin(), interface_.outputs.end());
    name_values(proto(), std::move(names), std::move(taken));
    return {proto().SerializeAsString(), std::move(is_read)};
  }

 private:
  // A result is copied if no node computes it, or if it is another output too.
  Renaming name_interface(Strings& roots) {
    Renaming names;
    for (size_t i = 0; i < graph().inputs.size(); ++i)
      names[name_of_value(graph().inputs[i])] = interface_.inputs[i];
    Names computed;
    for (const onnx::NodeProto& node : proto().node())
      computed.insert(node.output().begin(), node.output().end());
    for (size_t i = 0; i < interface_.outputs.size(); ++i) {
      if (computed.erase(roots[i]) == 0)
        roots.push_back(roots[i] = compute("Identity", {roots[i]}));
      names[roots[i]] = interface_.outputs[i];
    }
    return names;
  }

  std::vector<bool> find_read_inputs() {
    Names read;
    for (const onnx::NodeProto& node : proto().node())
      read.insert(node.input().begin(), node.input().end());
    std::vector<bool> is_read;
    for (const ValueId id : graph().inputs) is_read.push_back(read.contains(name_of_value(id)));
    return is_read;
  }

  // Writes the nodes that a file has in another form than a session's model does.
  std::optional<std::string> written_for_files(ValueId id) {
    const Node& node = graph()[id];
    switch (node.op) {
      case Op::Scalar: return random_bits(node.type.dtype);
      case Op::Reshape: return reshape(node);
      case Op::Expand: return expand(node);
      case Op::Slice: return slice(node);
      case Op::Extra: return result_name(node.inputs[0], node.attribute<int64_t>("index"));
      case Op::Onnx: return op_type(node) == kSizes ? sizes(node.sizes[0], false) : onnx(id);
      default: return std::nullopt;
    }
  }

  static std::string result_name(ValueId id, int64_t index) {
    return fmt::format("result:{}:{}", id, index);
  }

  std::string onnx(ValueId id) {
    const Node& node = graph()[id];
    Strings inputs;
    for (const ValueId input : node.inputs) inputs.push_back(name_of_value(input));
    if (node.find(kAbsent) != nullptr) {
      for (const int64_t position : node.attribute<Ints>(kAbsent))
        inputs.insert(inputs.begin() + position, "");
    }
    const std::string_view op = op_type(node);
    const size_t dot = op.rfind('.');  // a domain may come before the name
    onnx::NodeProto& written = add_node(op.substr(dot + 1), inputs, result_name(id, 0));
    if (dot != std::string_view::npos) written.set_domain(std::string(op.substr(0, dot)));
    for (const auto& [name, value] : node.attributes) {
      const bool is_for_scopes =
          (name == kDtypes || name == kRanks) && (op == "If" || op == "Loop");
      if (name == kProto) written.MergeFromString(std::get<std::string>(value));
      if (is_for_scopes || !name.starts_with('@')) set_attribute(written, name, value);
    }
    const auto count = node.find(kRanks) != nullptr ? std::ssize(node.attribute<Ints>(kRanks)) : 1;
    for (int64_t index = 1; index < count; ++index) written.add_output(result_name(id, index));
    return result_name(id, 0);
  }

  // The target is a constant where it can be, since runtimes then know the result's shape.
  std::string reshape(const Node& node) {
    const Node& input = graph()[node.inputs[0]];
    const std::string x = name_of_value(node.inputs[0]);
    const Shape& from = input.type.shape;
    const Shape& to = node.type.shape;
    if (input.op == Op::Size && to.size() == 1) return sizes(input.sizes[0], false);
    if (const auto target = constant_target(from, to))
      return compute("Reshape", {x, add_ints(*target, false)});
    if (const auto axes = added_axes(from, to))
      return compute("Unsqueeze", {x, add_ints(*axes, false)});
    if (const auto axes = added_axes(to, from))
      return compute("Squeeze", {x, add_ints(*axes, false)});
    return compute("Reshape", {x, sizes(to, false)}, {{"allowzero", 1}});
  }

  std::optional<std::string> expand(const Node& node) {
    if (is_narrow_float(node.type.dtype) && node.type.dtype != DType::Float16) return std::nullopt;
    const Shape& from = graph()[node.inputs[0]].type.shape;
    Shape to = node.type.shape;
    for (int64_t axis = -std::ssize(from); axis < 0; ++axis) {
      if (!from.end()[axis].is_number() && from.end()[axis] == to.end()[axis]) to.end()[axis] = 1;
    }
    return compute("Expand", {name_of_value(node.inputs[0]), sizes(to, false)});
  }

  std::string slice(const Node& node) {
    const Shape& whole = graph()[node.inputs[0]].type.shape;
    Shape starts;
    Shape ends;
    Shape axes;
    Shape steps;
    for (size_t axis = 0; axis < whole.size(); ++axis) {
      const Dim& count = node.type.shape[axis];
      if (count == whole[axis]) continue;
      starts.push_back(node.sizes[0][axis]);
      steps.push_back(node.sizes[1][axis]);
      ends.push_back(starts.back() + count * steps.back());
      axes.emplace_back(static_cast<int64_t>(axis));
    }
    return compute("Slice", {name_of_value(node.inputs[0]), sizes(starts, false),
                             sizes(ends, false), sizes(axes, false), sizes(steps, false)});
  }

  // ONNX Runtime has no RandomUniform from opset 22 on, so the bits are those of a dropout mask.
  std::string random_bits(DType dtype) {
    Ints powers;
    for (int bit = 0; bit < 52; ++bit) powers.push_back(int64_t{1} << bit);
    const std::string places = cast(add_ints(powers, false), DType::Float64);
    const std::string half = compute("Reciprocal", {cast(add_ints({2}, true), DType::Float32)});
    const std::string mask = fresh_name();
    add_node("Dropout", {places, half, cast(add_ints({1}, true), DType::Bool)}, fresh_name())
        .add_output(mask);
    const std::string bits = compute("Mul", {places, cast(mask, DType::Float64)});
    return cast(compute("ReduceSum", {bits}, {{"keepdims", int64_t{0}}}), dtype);
  }

  std::string cast(const std::string& x, DType dtype) {
    return compute("Cast", {x}, {{"to", int64_t{info(dtype).onnx_code}}});
  }

  std::string compute(std::string_view op, const Strings& inputs,
                      const Attributes& attributes = {}) {
    std::string name = fresh_name();
    onnx::NodeProto& node = add_node(op, inputs, name);
    for (const auto& [key, value] : attributes) set_attribute(node, key, value);
    return name;
  }

  // Each of these three gives a vector of one element.
  std::string symbol(const SymbolSource& source) {
    const ValueId id = graph().outputs[source.output];
    if (!source.axis) return name_of_value(id);
    return compute("Shape", {name_of_value(id)},
                   {{"start", *source.axis}, {"end", *source.axis + 1}});
  }

  // ONNX's Div rounds toward zero.
  std::string quotient(const Dim& dim) {
    std::string dividend = size(dim.left());
    const std::string divisor = size(dim.right());
    if (!algebra_.is_nonnegative(dim.left()) || !algebra_.is_nonnegative(dim.right()))
      dividend = compute("Sub", {dividend, compute("Mod", {dividend, divisor})});
    return compute("Div", {dividend, divisor});
  }

  std::string size(const Dim& dim) {
    using Kind = Dim::Kind;
    if (dim.is_number()) return add_ints({dim.number()}, false);
    if (dim.kind() == Kind::Symbol) return symbol(interface_.symbols.at(dim.symbol_index()));
    if (dim.kind() == Kind::FloorDiv) return quotient(dim);
    const Dim& right = dim.right();
    const bool subtracts =
        dim.kind() == Kind::Add && right.kind() == Kind::Mul && right.right() == -1;
    const Strings operands{size(dim.left()), size(subtracts ? right.left() : right)};
    if (dim.kind() == Kind::Add) return compute(subtracts ? "Sub" : "Add", operands);
    if (dim.kind() == Kind::Mul) return compute("Mul", operands);
    return compute(dim.kind() == Kind::Min ? "Min" : "Max", operands);
  }

  std::string sizes(const Shape& given, bool as_scalar) override {
    const Shape dims = algebra_.simplify(given);
    if (std::ranges::all_of(dims, &Dim::is_number)) return add_ints(to_ints(dims), as_scalar);
    Strings parts;
    for (auto dim = dims.begin(); dim != dims.end();) {
      const auto run_end = std::ranges::find(dim, dims.end(), false, &Dim::is_number);
      parts.push_back(run_end == dim ? size(*dim) : add_ints(to_ints({dim, run_end}), false));
      dim = std::max(run_end, dim + 1);
    }
    if (as_scalar) return compute("Squeeze", parts);
    return parts.size() == 1 ? parts[0] : compute("Concat", parts, {{"axis", 0}});
  }

  const Interface& interface_;
  SizeAlgebra& algebra_;
};

}  // namespace

WrittenGraph write_graph(const Graph& graph, const Interface& interface, SizeAlgebra& algebra) {
  return FileWriter(graph, interface, algebra).write();
}

}  // namespace torch_ort::runtime::exporting
