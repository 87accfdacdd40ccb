#include "backend/engine/run_profiler.h"

#include <ATen/EmptyTensor.h>

#include <algorithm>
#include <iomanip>
#include <sstream>
#include <unordered_map>

#include "aten_ops/operator.h"
#include "runtime/library/library.h"

namespace torch_ort::backend {
namespace {

using profile::Kind;
using profile::Phase;
using profile::without_overload;
using runtime::StepWork;

// Such as "aten::mm @ model.py:12 (backward, 33.6 MFLOP)". PyTorch's table groups by name, and has
// a count of operations only for a few names of its own.
std::string row_name(const profile::Key& key, int64_t flops, size_t fused) {
  std::vector<std::string> notes;
  if (key.is_backward) notes.emplace_back("backward");
  if (key.kind == Kind::Copy) notes.emplace_back("copy");
  if (key.kind == Kind::Fallback) notes.emplace_back("fallback");
  if (fused != 0) notes.push_back(c10::str("+", fused, " fused"));
  if (flops != 0) {
    const bool is_large = flops >= 1'000'000'000;
    std::ostringstream text;
    text << std::setprecision(3) << static_cast<double>(flops) / (is_large ? 1e9 : 1e6);
    notes.push_back(text.str() + (is_large ? " GFLOP" : " MFLOP"));
  }
  const std::string line = key.line.substr(key.line.rfind('/') + 1);
  return c10::str(key.op, " @ ", line.empty() ? "?" : line,
                  notes.empty() ? "" : c10::str(" (", c10::Join(", ", notes), ")"));
}

}  // namespace

RunProfiler::RunProfiler(const Engine& engine, const graph::Graph& graph,
                         std::span<const aten_ops::Operator* const> ops, const RunSites& sites)
    : engine_(engine), ops_(ops), sites_(sites), is_product_(ops.size()) {
  run_timer_.emplace(Phase::Launching);
  const profile::Timer overhead(Phase::Profiling);
  for (const graph::Node& node : graph.nodes) {
    const auto* entry = runtime::library::find_entry(node.op);
    if (entry == nullptr || entry->planning.flops == nullptr) continue;
    if (node.origin >= 0 && node.origin < std::ssize(is_product_)) is_product_[node.origin] = true;
  }
}

// A graph of early checks has no list of ops.
profile::Key RunProfiler::key_of(graph::OpIndex op) const {
  if (op < 0 || op >= std::ssize(ops_)) {
    return {.op = ops_.empty() ? "checks of values" : "a result of the graph"};
  }
  profile::Key key{.op = without_overload(ops_[op]->name)};
  if (op >= std::ssize(sites_.ops)) return key;
  const OpSite& site = sites_.ops[op];
  key.line = site.line;
  key.is_backward = site.is_backward || sites_.is_backward;
  for (const graph::Shape& shape : site.shapes) {
    key.shapes.push_back(graph::evaluate(shape, sites_.symbols));
  }
  return key;
}

RunProfiler::Body RunProfiler::describe(const StepWork& work) const {
  graph::OpIndex main = work.ops.empty() ? graph::kNoOp : work.ops.front().index;
  if (work.ops.empty() && work.output && sites_.writer_of) main = sites_.writer_of(*work.output);
  Body body{key_of(main), {.flops = work.flops}, std::max<int64_t>(work.bytes, 1)};
  for (const auto& [op, summed_products] : work.ops) {
    if (op < 0 || op >= std::ssize(ops_)) continue;
    if (is_product_[op]) body.amounts.flops += 2 * summed_products;
    if (op != main) body.amounts.fused.insert(without_overload(ops_[op]->name));
  }
  if (work.kind == StepWork::Kind::Fallback) body.key.kind = Kind::Fallback;
  if (work.kind == StepWork::Kind::Copy) {
    body.key.kind = Kind::Copy;
    body.amounts.copied_bytes = work.bytes / 2;  // each is loaded and stored
  }
  return body;
}

// The range encloses the launch, so on a GPU torch.profiler finds the kernel's own time for it.
void RunProfiler::show_in_torch_profiler() {
  at::RecordFunction& range = range_.emplace(at::RecordScope::FUNCTION);
  if (!range.isActive()) return;
  const Body& main = *std::ranges::max_element(bodies_, {}, &Body::bytes);
  int64_t flops = 0;
  std::set<std::string> fused;
  for (const Body& body : bodies_) {
    flops += body.amounts.flops;
    fused.insert(body.amounts.fused.begin(), body.amounts.fused.end());
    if (&body != &main) fused.insert(body.key.op);
  }
  std::vector<c10::IValue> operands;
  std::unordered_map<std::string, c10::IValue> details;
  if (range.needsInputs()) {
    for (const graph::Ints& shape : main.key.shapes) {
      operands.emplace_back(at::Tensor(at::detail::empty_meta(shape, at::kFloat)));
    }
    details = {{"line", main.key.line}, {"flops", flops}, {"fused", c10::Join(", ", fused)}};
  }
  const std::string name = row_name(main.key, flops, fused.size());
  range.before(std::string_view(name), &operands, &details);
}

void RunProfiler::begin_step(std::vector<StepWork> work) {
  if (is_timed_) engine_.executor->synchronize();
  {
    const profile::Timer overhead(Phase::Profiling);
    bodies_.clear();
    for (const StepWork& each : work) bodies_.push_back(describe(each));
    if (profile::is_torch_profiler_on()) show_in_torch_profiler();
  }
  step_timer_.emplace(bodies_.front().key.kind == Kind::Fallback ? Phase::Fallbacks : Phase::Steps);
}

void RunProfiler::end_step(int64_t copied_bytes) {
  if (is_timed_) engine_.executor->synchronize();
  const double seconds = step_timer_ ? step_timer_->seconds() : 0;
  step_timer_.reset();
  range_.reset();
  if (!is_timed_) return;
  const profile::Timer overhead(Phase::Profiling);
  double bytes = 0;
  for (const Body& body : bodies_) bytes += static_cast<double>(body.bytes);
  bodies_.front().amounts.copied_bytes += copied_bytes;
  for (Body& body : bodies_) {
    body.amounts.seconds = seconds * static_cast<double>(body.bytes) / bytes;
    profile::add(std::move(body.key), std::move(body.amounts));
  }
}

void RunProfiler::finish() {
  if (!is_timed_ || !run_timer_ || !bodies_.empty()) return;
  const double seconds = run_timer_->seconds();
  run_timer_->charge_to(Phase::Steps);
  const profile::Timer overhead(Phase::Profiling);
  const profile::Key last = key_of(static_cast<graph::OpIndex>(ops_.size()) - 1);
  profile::add({last.line, last.is_backward, Kind::WholeGraph, profile::summarize(ops_)},
               {.seconds = seconds});
}

}  // namespace torch_ort::backend
