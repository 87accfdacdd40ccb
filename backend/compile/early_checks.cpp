#include "backend/compile/early_checks.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>

#include "runtime/aten_memory.h"
#include "runtime/graph/ops.h"
#include "runtime/graph/rewrite.h"

namespace torch_ort::backend {
namespace {

using namespace graph;

// The same inputs, and one output that is true if any check would fail.
Graph any_failure(const Graph& graph) {
  Builder g;
  Values inputs;
  for (const ValueId input : graph.inputs) inputs.push_back(g.input(graph[input].type));
  Value failed = full(g, {DType::Bool, {1}}, 0);
  splice(g, graph, inputs,
         [&](Builder&, const Node& node, const Values& x) -> std::optional<Value> {
           if (node.op != Op::Guard) return std::nullopt;
           failed = failed | any(flatten(~x[0]), {0});
           return where(x[0], x[1], x[2]);
         });
  g.output(failed);
  Graph result = std::move(g).finish();
  result.checks.clear();
  return result;
}

bool is_costly(const Node& node) {
  const OpKind kind = kind_of(node.op);
  return (kind == OpKind::Library && node.op != Op::CumSum) || kind == OpKind::Function;
}

}  // namespace

std::unique_ptr<EarlyChecks> EarlyChecks::of(Engine& engine, const Graph& graph) {
  if (!engine.traits().is_asynchronous || graph.checks.empty()) return nullptr;
  Graph checks = any_failure(graph);
  if (std::ranges::none_of(graph.nodes, is_costly) || std::ranges::any_of(checks.nodes, is_costly))
    return nullptr;
  return std::make_unique<EarlyChecks>(engine, std::move(checks));
}

EarlyChecks::Answer EarlyChecks::start(const GraphCall& call, std::span<void* const> inputs,
                                       std::span<const int64_t> scalars) {
  explanation::Preparation work;
  return Answer(
      runtime::bytes_of(plans_.get(call, {}, {}, work)->run(inputs, scalars, {}).outputs[0], 1));
}

EarlyChecks::Answer::Answer(const at::Tensor& failed) : failed_(failed) {
  if (failed.is_cpu()) return;
  // A storage from this allocator is pinned, whichever device has claimed to be the accelerator.
  const c10::Storage pinned(c10::Storage::use_byte_size_t(), 1,
                            at::detail::getCUDAHooks().getPinnedMemoryAllocator());
  failed_ = runtime::bytes_of(pinned, 1).copy_(failed, /*non_blocking=*/true);
  copied_.emplace(c10::kCUDA)
      .record(c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(failed.device()));
}

bool EarlyChecks::Answer::passed() const {
  if (copied_) copied_->synchronize();
  return *failed_.const_data_ptr<uint8_t>() == 0;
}

}  // namespace torch_ort::backend
