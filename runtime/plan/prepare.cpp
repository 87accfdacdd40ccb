#include "runtime/plan/prepare.h"

#include "runtime/graph/functions.h"
#include "runtime/graph/rewrite.h"
#include "runtime/plan/epilogues.h"
#include "runtime/plan/few_queries.h"
#include "runtime/plan/merging.h"
#include "runtime/plan/own_products.h"
#include "runtime/plan/padding.h"
#include "runtime/plan/small_assemblies.h"
#include "runtime/plan/splitting.h"
#include "runtime/plan/thin_products.h"
#include "runtime/plan/windows.h"

namespace torch_ort::runtime::plan {
namespace {

using namespace graph;

constexpr std::string_view kDeclined = "declined";

std::vector<bool> find_extras(const Graph& graph) {
  std::vector<bool> has_extras(graph.nodes.size());
  for (const Node& node : graph.nodes) {
    if (node.op == Op::Extra) has_extras[node.inputs[0]] = true;
  }
  return has_extras;
}

// Asks the library about each node that it may take or leave, and notes its answer on the node.
void consult_library(Graph& graph, const Target& target) {
  const std::vector<bool> has_extras = find_extras(graph);
  for (ValueId id = 0; id < graph.size(); ++id) {
    Node& node = graph.nodes[id];
    const LibraryOp* entry = target.find(node.op);
    if (entry == nullptr || !entry->accept) continue;
    const Attributes answer =
        entry->accept(graph, node, has_extras[id]).value_or(Attributes{{kDeclined, int64_t{1}}});
    node.attributes.insert(node.attributes.end(), answer.begin(), answer.end());
  }
}

std::optional<Value> improve_assembly(Builder& g, const Node& node, const Values& inputs) {
  if (auto better = write_through_window(g, node, inputs)) return better;
  if (auto better = add_into_window(node, inputs)) return better;
  if (auto better = select_halves(node, inputs)) return better;
  return put_one_slice(node, inputs);
}

}  // namespace

Graph prepare(Graph graph, const Target& target) {
  if (target.fuses_epilogues) graph = fuse_epilogues(graph);
  // Its body has a product that the library must be asked about.
  if (target.find(Op::IntConv) == nullptr) {
    graph = inline_bodies(graph, [](const Node& node) { return node.op != Op::IntConv; });
  }
  consult_library(graph, target);
  graph = inline_bodies(graph, [&](const Node& node) {
    if (!is_library_call(node.op)) return kind_of(node.op) == OpKind::Function;
    return target.find(node.op) != nullptr && node.find(kDeclined) == nullptr;
  });
  graph = narrow_products(std::move(graph), target);
  const std::vector<bool> has_extras = find_extras(graph);
  // Each of these looks at other ops, so one pass serves them all.
  graph = rewrite(graph, [&](Builder& g, const Node& node, const Values& inputs) {
    if (has_epilogue(node)) return std::optional<Value>();
    std::optional<Value> better = improve_assembly(g, node, inputs);
    if (!better) better = reduce_thin_product(node, inputs, target);
    if (!better) better = fit_own_product(node, inputs, target);
    if (!better) better = separate_bias(node, inputs);
    if (node.op == Op::Attention && target.reduces_thin_products &&
        !has_extras[id_of(node, graph)]) {
      better = attend_to_few(node, inputs, target);
    }
    if (!better && target.pads_products) better = pad_product(g, node, inputs);
    if (!better && target.splits_reductions) better = split_reduction(g, node, inputs);
    return better;
  });
  return merge_near_duplicates(graph);
}

}  // namespace torch_ort::runtime::plan
