#include "backend/lazy/verdict.h"

#include <c10/util/Load.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "runtime/aten/streams.h"
#include "runtime/graph/kernel_call.h"

namespace torch_ort::backend {
namespace {

// A chain of unsettled runs holds memory, so at this length it is settled, whether read or not.
constexpr int kMaxDepth = 64;

std::atomic<int64_t> failed_verdicts = 0;

std::string message_of(const std::exception_ptr& exception) try {
  std::rethrow_exception(exception);
} catch (const c10::Error& error) {
  return error.what_without_backtrace();
} catch (const std::exception& error) {
  return error.what();
}

}  // namespace

bool Origin::is_sound() const { return !verdict || (verdict->is_settled() && fault() == nullptr); }

Fault Origin::fault() const { return verdict ? verdict->fault(output) : nullptr; }

Origin failed_by(Fault fault) { return {std::make_shared<Verdict>(std::move(fault))}; }

Verdict::Verdict(std::shared_ptr<const graph::Graph> graph, c10::Storage status,
                 std::vector<Origin> inputs, size_t outputs)
    : graph_(std::move(graph)),
      status_(std::move(status)),
      inputs_(std::move(inputs)),
      outputs_(outputs) {
  for (const Origin& input : inputs_) {
    if (input.verdict && !input.verdict->is_settled()) {
      depth_ = std::max(depth_, input.verdict->depth_ + 1);
    }
  }
  take_kernel_errors();
  if (depth_ >= kMaxDepth || !kernel_faults_.empty()) settle();
}

void Verdict::take_kernel_errors() {
  for (size_t check = 0; check < graph_->checks.size(); ++check) {
    const std::shared_ptr<graph::KernelError>& left = graph_->checks[check].error;
    const std::exception_ptr exception = left ? left->take() : nullptr;
    if (!exception) continue;
    auto error = std::make_shared<graph::KernelError>();
    error->raised = exception;
    kernel_faults_.emplace_back(
        check, std::make_shared<const graph::Check>(
                   graph::Check{.message = message_of(exception), .error = std::move(error)}));
  }
}

Verdict::Verdict(Fault failure) : faults_{std::move(failure)} { ++failed_verdicts; }

Verdict::~Verdict() {
  if (!faults_.empty()) --failed_verdicts;
}

bool Verdict::any_has_failed() { return failed_verdicts.load(std::memory_order_relaxed) != 0; }

void Verdict::send_status() {
  if (!status_ || flags_) return;
  const runtime::OnDefaultStream stream(status_.device());
  flags_.emplace(status_);
}

std::vector<std::pair<size_t, Fault>> Verdict::take_own_faults() {
  send_status();
  if (flags_ && !flags_->are_clear()) settle();
  return std::exchange(own_faults_, {});
}

Fault Verdict::fault(size_t output) {
  if (!is_settled()) settle();
  return faults_.empty() ? nullptr : faults_[output];
}

void Verdict::settle() {
  send_status();
  const graph::Graph& graph = *graph_;
  std::vector<Fault> causes(graph.size());
  bool any = !kernel_faults_.empty() || (flags_ && !flags_->are_clear());
  for (size_t i = 0; i < inputs_.size(); ++i) {
    causes[graph.inputs[i]] = inputs_[i].fault();
    any = any || causes[graph.inputs[i]] != nullptr;
  }

  if (any) spread(causes);
  inputs_.clear();
  kernel_faults_.clear();
  status_ = {};
  flags_.reset();
  graph_ = nullptr;
}

// The failure of the node's own check, which it also notes. Null if there is none.
Fault Verdict::own_fault_at(const graph::Node& node) {
  const std::vector<graph::Check>& checks = graph_->checks;
  if (node.op == graph::Op::Aten) {
    for (const auto& [check, fault] : kernel_faults_) {
      if (checks[check].error == node.call->error)
        return own_faults_.emplace_back(check, fault).second;
    }
  }
  if (node.op != graph::Op::Guard || !flags_) return nullptr;
  const int64_t check = node.attribute<int64_t>("check");
  if (c10::load<int32_t>(&flags_->bytes()[check * sizeof(int32_t)]) == 0) return nullptr;
  return own_faults_.emplace_back(check, std::make_shared<const graph::Check>(checks[check]))
      .second;
}

// From the inputs and the failed checks to the outputs. The earliest failure is the one to report.
void Verdict::spread(std::vector<Fault>& causes) {
  const graph::Graph& graph = *graph_;
  for (graph::ValueId id = 0; id < graph.size(); ++id) {
    for (const graph::ValueId input : graph[id].inputs) {
      if (causes[id] == nullptr) causes[id] = causes[input];
    }
    if (causes[id] == nullptr) causes[id] = own_fault_at(graph[id]);
  }
  for (size_t i = 0; i < outputs_; ++i) faults_.push_back(causes[graph.outputs[i]]);
  if (!faults_.empty()) ++failed_verdicts;
}

void raise(const graph::Check& check) {
  if (check.error) std::rethrow_exception(check.error->raised);
  TORCH_CHECK_INDEX(check.kind != graph::Check::Kind::Index, check.message);
  TORCH_CHECK_WITH(OutOfMemoryError, check.kind != graph::Check::Kind::Memory, check.message);
  C10_THROW_ERROR(Error, check.message);
}

}  // namespace torch_ort::backend
