#include "backend/lazy/verdict.h"

#include <c10/util/Load.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "runtime/aten/streams.h"

namespace torch_ort::backend {
namespace {

// A chain of unsettled runs holds memory, so at this length it is settled, whether read or not.
constexpr int kMaxDepth = 64;

std::atomic<int64_t> failed_verdicts = 0;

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
  if (depth_ >= kMaxDepth) settle();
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
  bool any = flags_ && !flags_->are_clear();
  for (size_t i = 0; i < inputs_.size(); ++i) {
    causes[graph.inputs[i]] = inputs_[i].fault();
    any = any || causes[graph.inputs[i]] != nullptr;
  }

  if (any) spread(causes);
  inputs_.clear();
  status_ = {};
  flags_.reset();
  graph_ = nullptr;
}

// From the inputs and the failed checks to the outputs. The earliest failure is the one to report.
void Verdict::spread(std::vector<Fault>& causes) {
  const std::span<const uint8_t> status = flags_ ? flags_->bytes() : std::span<const uint8_t>();
  const graph::Graph& graph = *graph_;
  for (graph::ValueId id = 0; id < graph.size(); ++id) {
    for (const graph::ValueId input : graph[id].inputs) {
      if (causes[id] == nullptr) causes[id] = causes[input];
    }
    if (causes[id] != nullptr || graph[id].op != graph::Op::Guard) continue;
    const int64_t check = graph[id].attribute<int64_t>("check");
    if (c10::load<int32_t>(&status[check * sizeof(int32_t)]) == 0) continue;
    causes[id] = std::make_shared<const graph::Check>(graph.checks[check]);
    own_faults_.emplace_back(check, causes[id]);
  }
  for (size_t i = 0; i < outputs_; ++i) faults_.push_back(causes[graph.outputs[i]]);
  if (!faults_.empty()) ++failed_verdicts;
}

void raise(const graph::Check& check) {
  TORCH_CHECK_INDEX(check.kind != graph::Check::Kind::Index, check.message);
  TORCH_CHECK_WITH(OutOfMemoryError, check.kind != graph::Check::Kind::Memory, check.message);
  C10_THROW_ERROR(Error, check.message);
}

}  // namespace torch_ort::backend
