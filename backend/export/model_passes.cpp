#include "backend/export/model_passes.h"

#include <algorithm>
#include <set>

#include "aten_ops/onnx_forms/form.h"
#include "runtime/export/opsets.h"
#include "runtime/export/peepholes.h"
#include "runtime/export/refusal.h"
#include "runtime/export/shape_hints.h"
#include "runtime/export/tool_fixes.h"
#include "runtime/graph/functions.h"
#include "runtime/graph/rewrite.h"
#include "runtime/ort/legalize.h"

namespace torch_ort::backend {
namespace {

using namespace graph;
using namespace runtime::exporting;
using aten_ops::File;

bool mentions(const Dim& dim, const std::vector<bool>& symbols) {
  if (dim.is_number()) return false;
  if (dim.kind() == Dim::Kind::Symbol) return symbols[dim.symbol_index()];
  return mentions(dim.left(), symbols) || mentions(dim.right(), symbols);
}

std::vector<bool> find_factors(const Graph& graph) {
  std::vector<bool> feeds_only_products(graph.size(), true);
  for (const ValueId output : graph.outputs) feeds_only_products[output] = false;
  for (const Node& node : graph.nodes) {
    if (node.op == Op::Mul) continue;
    for (const ValueId input : node.inputs) feeds_only_products[input] = false;
  }
  return feeds_only_products;
}

// Whether the node would turn a small absolute error in an input near 0 into a large one.
bool magnifies(const Graph& graph, const Node& node, size_t input) {
  static const std::set<std::string_view> whole_calls{"aten::pow.Tensor_Scalar", "aten::lgamma",
                                                      "aten::special_ndtri"};
  if (node.op == Op::Aten) return whole_calls.contains(node.call->name);
  if (node.op == Op::Div) return input == 1;
  if (node.op == Op::Pow) {
    const Node& exponent = graph[node.inputs[1]];
    const auto is_below_one = [](auto number) { return number < 1; };
    return input == 0 &&
           (exponent.op != Op::Constant || std::visit(is_below_one, exponent.literal()));
  }
  return node.op == Op::Log || node.op == Op::Sqrt || node.op == Op::Equal || node.op == Op::Less ||
         node.op == Op::LessOrEqual;
}

// The values whose errors reach such an input. A product or a normalization mixes in larger terms.
std::vector<bool> find_magnified(const Graph& graph) {
  std::vector<bool> is_magnified(graph.size());
  for (ValueId id = graph.size(); id-- > 0;) {
    const Node& node = graph[id];
    const OpKind kind = kind_of(node.op);
    const bool passes_on = is_magnified[id] && kind != OpKind::Library && kind != OpKind::Composite;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (passes_on || magnifies(graph, node, i)) is_magnified[node.inputs[i]] = true;
    }
  }
  return is_magnified;
}

// A body that is ONNX's own op where that fits the call, and else the rule's nodes. Unless it
// `prefers_form`, it takes ONNX's op only if the rule needs to know a dynamic size.
AtenCall::Body form_or_rule(const AtenCall& whole, File file, bool prefers_form) {
  return [whole, file = std::move(file), prefers_form](
             Builder& g, const std::vector<Argument>& arguments, const TensorTypes& results) {
    const auto attempt = [](const auto& lower) {
      try {
        return lower();
      } catch (const SymbolicSize&) {
        return Values();
      }
    };
    const auto by_rule = [&] { return whole.body(g, arguments, results); };
    const auto by_form = [&] {
      aten_ops::Call call(g, whole.name, arguments, results, whole.default_dtype);
      return aten_ops::find_form(whole.name)(call, file);
    };
    Values values = prefers_form ? attempt(by_form) : attempt(by_rule);
    if (values.empty() && !prefers_form) values = attempt(by_form);
    if (values.size() == results.size()) return values;
    Values all = by_rule();
    std::ranges::copy(values, all.begin());
    return all;
  };
}

// Each composite becomes ONNX's own op or its body. One that folding will compute takes its body,
// which an executor can run.
Graph expand_composites(Graph graph, const std::vector<ModelInput>& inputs, File file,
                        bool prefers_forms) {
  const std::vector<bool> is_constant = find_constants(graph, inputs);
  const std::vector<bool> is_factor = find_factors(graph);
  const std::vector<bool> is_magnified = find_magnified(graph);
  for (ValueId id = 0; id < graph.size(); ++id) {
    std::shared_ptr<const AtenCall>& call = graph.nodes[id].call;
    if (!call || aten_ops::find_form(call->name) == nullptr) continue;
    file.feeds_only_products = is_factor[id];
    file.needs_relative_accuracy = is_magnified[id];
    auto choosing = std::make_shared<AtenCall>(*call);
    choosing->body = form_or_rule(*call, file, prefers_forms && !is_constant[id]);
    call = std::move(choosing);
  }
  OpIndex latest = kNoOp;  // a node is asked about just before it is inlined
  try {
    return inline_bodies(graph, [&](const Node& node) {
      latest = node.origin;
      return runtime::ort::runs_natively(node);
    });
  } catch (const SymbolicSize&) {
    throw Refusal(latest, "its rule does not cover these arguments at dynamic sizes");
  }
}

bool may_be_mask(const ModelInput& input) {
  return !input.weight.defined() || input.weight.cpu().abs().ge(kMaskMagnitude).any().item<bool>();
}

// A folded weight has the name of its source so far, and gets a number if both are in the file.
void name_inputs(std::vector<ModelInput>& inputs, Interface& interface) {
  std::set<std::string> taken(interface.outputs.begin(), interface.outputs.end());
  for (const ModelInput& input : inputs) {
    if (!input.is_foldable()) taken.insert(input.name);
  }
  int64_t count = 0;
  for (ModelInput& input : inputs) {
    const std::string stem = input.name;
    while (input.is_foldable() && !taken.insert(input.name).second)
      input.name = stem + ":" + std::to_string(count++);
    interface.inputs.push_back(input.name);
  }
}

}  // namespace

// The passes, in their order.
WrittenGraph write_model(Graph graph, std::vector<ModelInput>& inputs, Interface interface,
                         ModelOptions options) {
  std::vector<bool> is_axis;
  std::vector<bool> is_computed;
  for (const auto& [output, axis] : interface.symbols) {
    is_axis.push_back(axis.has_value());
    is_computed.push_back(graph[graph.outputs[output]].op != Op::Input);
  }
  SizeAlgebra algebra(is_axis);
  const File file{options.opset, algebra,
                  [&](const Dim& dim) { return mentions(dim, is_computed); },
                  [&](Value input) {  // a rewrite makes the inputs first, so an id is also an index
                    const ModelInput& stored = inputs[input.id()];
                    return stored.is_foldable() && stored.weight.cpu().ge(0).all().item<bool>();
                  }};
  graph = merge_duplicates(algebra.simplify(graph));
  graph = expand_composites(std::move(graph), inputs, file, options.is_for_inference);
  graph = merge_duplicates(drop_idle_nodes(algebra.simplify(graph)));
  graph = fold_constants(graph, inputs);
  if (options.is_for_inference) graph = keep_nan_in_rectified_pools(graph);
  // The tools take the Attention of opset 23 for another op, so they fail on such files anyway.
  const bool is_for_tools = options.is_for_inference && options.opset < 23;
  if (is_for_tools) {
    graph = add_norm_biases(respell_rms_norms(graph));
  } else if (options.is_for_inference) {
    graph = fuse_rms_norms(graph);
  }
  graph = algebra.simplify(runtime::ort::legalize_for_export(drop_idle_nodes(graph)));
  graph = clip_at_zero(fold_constants(merge_duplicates(graph), inputs));
  if (is_for_tools) {
    graph = keep_masks_unquantized(graph, [&](size_t i) { return may_be_mask(inputs[i]); });
    graph = add_shape_hints(keep_indices_unquantized(graph), interface, algebra);
  }
  graph = fit_opset(graph, options.opset);
  name_inputs(inputs, interface);
  return write_graph(graph, interface, algebra);
}

}  // namespace torch_ort::backend
