// The TorchScript pass that gathers runs of supported nodes into ort::graph nodes.

#include <torch/csrc/jit/passes/pass_manager.h>
#include <torch/csrc/jit/passes/remove_mutation.h>
#include <torch/csrc/jit/passes/utils/subgraph_utils.h>
#include <torch/csrc/jit/runtime/profiling_record.h>
#include <torch/library.h>

#include <algorithm>

#include "backend/ops/dispatch.h"

namespace torch_ort::backend {
namespace {

namespace jit = torch::jit;
namespace aten = c10::aten;
namespace prim = c10::prim;

enum class Role : uint8_t {
  Computes,
  Joins,       // views, sizes and lists, which are not worth a graph by themselves
  StaysAhead,  // depends on nothing that a run computes or changes
  EndsTheRun,
};

bool holds_tensors(const c10::TypePtr& type) {
  return type->kind() == c10::TypeKind::TensorType ||
         std::ranges::any_of(type->containedTypes(), holds_tensors);
}

// What a call can be specialized on.
bool is_plain(const c10::TypePtr& type) {
  using Kind = c10::TypeKind;
  constexpr std::array kPlain{
      Kind::TensorType, Kind::IntType,    Kind::FloatType,     Kind::BoolType,     Kind::NumberType,
      Kind::NoneType,   Kind::StringType, Kind::DeviceObjType, Kind::OptionalType, Kind::ListType};
  return std::ranges::count(kPlain, type->kind()) != 0 &&
         std::ranges::all_of(type->containedTypes(), is_plain);
}

Role role_of_aten_op(const jit::Node& node) {
  const c10::FunctionSchema* schema = node.maybeSchema();
  if (schema == nullptr || schema->is_mutable() || node.hasSideEffects()) return Role::EndsTheRun;
  if (node.kind() == aten::size || node.kind() == aten::dim) return Role::Joins;
  if (node.kind() == aten::_grad_sum_to_size || node.kind() == aten::_size_if_not_equal) {
    return Role::Joins;
  }
  if (std::ranges::none_of(node.outputs(), holds_tensors, &jit::Value::type)) {
    // A number that is read from a tensor would be taken for a constant.
    const bool is_arithmetic =
        !node.inputs().empty() &&
        std::ranges::none_of(node.inputs(), holds_tensors, &jit::Value::type);
    return is_arithmetic ? Role::Joins : Role::EndsTheRun;
  }
  const auto op = c10::Dispatcher::singleton().findSchema(schema->operator_name());
  if (!op || op->hasTag(at::Tag::dynamic_output_shape)) return Role::EndsTheRun;
  if (schema->returns().front().alias_info() != nullptr) return Role::Joins;
  const bool is_lowered = find_operator(c10::toString(schema->operator_name())) != nullptr ||
                          op->hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
  return is_lowered ? Role::Computes : Role::EndsTheRun;
}

Role role_of(const jit::Node& node) {
  if (node.kind() == prim::Constant || node.kind() == prim::GetAttr) return Role::StaysAhead;
  if (!std::ranges::all_of(node.inputs(), is_plain, &jit::Value::type) ||
      !std::ranges::all_of(node.outputs(), is_plain, &jit::Value::type)) {
    return Role::EndsTheRun;
  }
  if (node.kind() == prim::ListConstruct || node.kind() == prim::ListUnpack ||
      node.kind() == prim::ConstantChunk) {
    return Role::Joins;
  }
  return node.kind().is_aten() ? role_of_aten_op(node) : Role::EndsTheRun;
}

// Nodes keep their order, and none in a run writes, so aliasing needs no analysis.
void gather_runs(jit::Block& block) {
  std::vector<std::vector<jit::Node*>> runs(1);
  for (jit::Node* node : block.nodes()) {
    for (jit::Block* inner : node->blocks()) gather_runs(*inner);
    const Role role = role_of(*node);
    if (role == Role::EndsTheRun) runs.emplace_back();
    if (role == Role::Computes || role == Role::Joins) runs.back().push_back(node);
  }
  const auto computes = [](const jit::Node* node) { return role_of(*node) == Role::Computes; };
  for (const auto& run : runs) {
    if (std::ranges::none_of(run, computes)) continue;
    jit::Node* fused = jit::SubgraphUtils::createSingletonSubgraph(
        run.back(), c10::Symbol::fromQualString("ort::graph"));
    std::for_each(run.rbegin() + 1, run.rend(),
                  [&](jit::Node* node) { jit::SubgraphUtils::mergeNodeIntoSubgraph(node, fused); });
  }
}

void fuse(std::shared_ptr<jit::Graph>& graph) {
  jit::ProfilingRecord::removeProfilingNodes(graph->block());
  jit::RemoveTensorMutation(graph);
  gather_runs(*graph->block());
}

TORCH_LIBRARY_FRAGMENT(torch_ort, m) {
  m.def("register_script_fusion", [] { jit::registerPrePass(fuse); });
}

}  // namespace
}  // namespace torch_ort::backend
