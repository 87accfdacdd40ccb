#include "runtime/export/shape_hints.h"

#include <algorithm>

#include "runtime/export/onnx_node.h"
#include "runtime/graph/rewrite.h"

namespace torch_ort::runtime::exporting {
namespace {

using namespace graph;

// Names one of the expressions that shape inference may have for a size.
using Spelling = size_t;
using Spellings = std::vector<Spelling>;  // by axis
constexpr Spelling kOurs = 0;

bool is_polynomial(const Dim& dim) {
  if (dim.is_number() || dim.kind() == Dim::Kind::Symbol) return true;
  return (dim.kind() == Dim::Kind::Add || dim.kind() == Dim::Kind::Mul) &&
         is_polynomial(dim.left()) && is_polynomial(dim.right());
}

bool is_dynamic(const Shape& shape) { return !std::ranges::all_of(shape, &Dim::is_number); }

bool matches_sizes(const Node& node) {
  const std::string_view op = op_type(node);
  return kind_of(node.op) == OpKind::Elementwise || op == "Sum" || op == "MatMul" || op == "Concat";
}

// Whether shape inference would take even a fixed size of the result for a dynamic one.
bool loses_fixed_sizes(const Node& node, const Values& x) {
  const std::string_view op = op_type(node);
  if (op == "ConvTranspose") return is_dynamic(node.type.shape);
  return op == "Slice" &&
         !std::ranges::equal(x[0].shape(), node.type.shape, [](const Dim& from, const Dim& to) {
           return from.is_number() || !to.is_number() || to == 1;
         });
}

class Hinter {
 public:
  Hinter(const Graph& graph, const Interface& interface, SizeAlgebra& algebra)
      : graph_(graph), algebra_(algebra) {
    for (size_t i = 0; i < interface.symbols.size(); ++i) {
      const auto& [output, axis] = interface.symbols[i];
      const ValueId id = graph.outputs[output];
      sources_.push_back(id);
      if (!axis || graph[id].op != Op::Input) continue;
      const Dim& size = graph[id].type.shape[*axis];
      if (size != Dim::symbol(static_cast<int64_t>(i))) renamed_.push_back(size);
    }
  }

  Graph hinted() && {
    return rewrite(graph_, [&](Builder& g, const Node& node, Values x) -> std::optional<Value> {
      if (x.empty()) return std::nullopt;
      if (matches_sizes(node)) reconcile(x);
      const Value result = g.copy(node, x);
      const bool is_source = std::ranges::count(sources_, id_of(node, graph_)) > 0;
      return loses_fixed_sizes(node, x) && !is_source ? restated(result) : result;
    });
  }

 private:
  // One of the formulas by which a window's size follows from its input's.
  struct Formula {
    Spelling spelling;
    Dim from;
    Dim to;
    Spelling result;
  };

  Value restated(Value x) {
    const Value hint =
        onnx_op("Reshape", {x, size_vector(x.builder(), x.shape())}, x.type(), {{"allowzero", 1}});
    known_[hint.id()] = Spellings(x.rank(), kOurs);
    return hint;
  }

  void reconcile(Values& operands) {
    const Values given = operands;
    for (Value& x : operands) {
      const Spellings own = spellings_of(x);
      const auto disagrees = [&](Value other) {
        for (int64_t axis = 0; axis < x.rank(); ++axis) {
          if (own[axis] != kOurs &&
              spelling_in(other, x.size(axis)).value_or(own[axis]) != own[axis])
            return other.id() != x.id();
        }
        return false;
      };
      if (std::ranges::any_of(given, disagrees)) x = restated(x);
    }
  }

  std::optional<Spelling> spelling_in(Value x, const Dim& size) {
    const auto axis = std::ranges::find(x.shape(), size) - x.shape().begin();
    return axis < x.rank() ? std::optional(spellings_of(x)[axis]) : std::nullopt;
  }

  // Values are derived in the order of their ids, so that this never recurses deeply.
  const Spellings& spellings_of(Value x) {
    for (; derived_ <= x.id(); ++derived_) {
      if (known_.contains(derived_)) continue;
      const Value next(x.builder(), derived_);
      Spellings spellings;
      for (int64_t axis = 0; axis < next.rank(); ++axis) spellings.push_back(derive(next, axis));
      known_[next.id()] = std::move(spellings);
    }
    return known_.at(x.id());
  }

  Spelling derive(Value x, int64_t axis) {
    const Dim& size = x.size(axis);
    if (size.is_number()) return kOurs;
    const Value maker = x.node().op == Op::Extra ? x.input(0) : x;
    const std::string_view op = op_type(maker.node());
    if (op == "Input") {
      const bool is_own =
          size.kind() == Dim::Kind::Symbol && std::ranges::count(renamed_, size) == 0;
      return is_own ? kOurs : ++count_;
    }
    if (op == "Range")
      return is_polynomial(size) && algebra_.is_nonnegative(size) ? kOurs : ++count_;
    const size_t operands = maker.node().inputs.size();
    if (operands == 0) return ++count_;
    if (op == "Resize" && op_type(maker.input(operands - 1).node()) == kSizes) return kOurs;
    // The writer may give a Reshape its sizes, or have it copy or infer them.
    if (op == "Reshape") return has_our_spellings(maker) ? kOurs : ++count_;
    for (size_t i = 0; i < operands; ++i) {
      if (const auto inherited = spelling_in(maker.input(i), size)) return *inherited;
    }
    if (op == "Expand" || ((op == "Concat" || op == "Pad") && has_our_spellings(maker)))
      return kOurs;
    if (op == "Conv" || op.ends_with("Pool")) return of_window(maker.input(0), axis, size);
    return ++count_;
  }

  bool has_our_spellings(Value maker) const {
    return std::ranges::all_of(maker.node().inputs, [&](ValueId id) {
      return std::ranges::all_of(known_.at(id), [](Spelling each) { return each == kOurs; });
    });
  }

  // The two branches of a residual block get one expression, and so need no hint.
  Spelling of_window(Value input, int64_t axis, const Dim& size) {
    const Spelling spelling = known_.at(input.id())[axis];
    for (const Formula& each : formulas_) {
      if (each.spelling == spelling && each.from == input.size(axis) && each.to == size)
        return each.result;
    }
    formulas_.push_back({spelling, input.size(axis), size, ++count_});
    return count_;
  }

  const Graph& graph_;
  SizeAlgebra& algebra_;
  std::vector<ValueId> sources_;  // the values of `graph_` that symbols are read from
  Shape renamed_;                 // sizes that the file's inputs have under more than one name
  std::map<ValueId, Spellings> known_;  // of the new graph's values
  ValueId derived_ = 0;                 // all values before it are known
  std::vector<Formula> formulas_;
  Spelling count_ = kOurs;
};

}  // namespace

Graph add_shape_hints(const Graph& graph, const Interface& interface, SizeAlgebra& algebra) {
  return Hinter(graph, interface, algebra).hinted();
}

}  // namespace torch_ort::runtime::exporting
