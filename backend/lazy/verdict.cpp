#include "backend/lazy/verdict.h"

#include <algorithm>

#include "runtime/aten_memory.h"
#include "runtime/streams.h"

namespace torch_ort::backend {
namespace {

// A chain of unsettled runs holds memory, so at this length it is settled, whether read or not.
constexpr int kMaxDepth = 64;

std::vector<int32_t> download(const c10::Storage& status) {
  if (!status) return {};
  const runtime::PlainDispatch plain;
  const runtime::OnDefaultStream stream(status.device());
  const at::Tensor host = runtime::bytes_of(status, static_cast<int64_t>(status.nbytes())).cpu();
  const auto* flags = static_cast<const int32_t*>(host.const_data_ptr());
  return {flags, flags + status.nbytes() / sizeof(int32_t)};
}

}  // namespace

bool Origin::is_sound() const { return !verdict || (verdict->is_settled() && fault() == nullptr); }

const graph::Check* Origin::fault() const { return verdict ? verdict->fault(output) : nullptr; }

Verdict::Verdict(std::shared_ptr<const graph::Graph> graph, c10::Storage status,
                 std::vector<Origin> inputs)
    : graph_(std::move(graph)), status_(std::move(status)), inputs_(std::move(inputs)) {
  for (const Origin& input : inputs_) {
    if (input.verdict && !input.verdict->is_settled()) {
      depth_ = std::max(depth_, input.verdict->depth_ + 1);
    }
  }
  if (depth_ >= kMaxDepth) settle();
}

const graph::Check* Verdict::fault(size_t output) {
  if (!is_settled()) settle();
  if (faults_.empty()) return nullptr;
  const auto& fault = faults_[output];
  return fault ? &*fault : nullptr;
}

void Verdict::settle() {
  const std::vector<int32_t> failed = download(status_);
  const graph::Graph& graph = *graph_;
  std::vector<const graph::Check*> causes(graph.size());
  bool any = std::any_of(failed.begin(), failed.end(), [](int32_t flag) { return flag != 0; });
  for (size_t i = 0; i < inputs_.size(); ++i) {
    causes[graph.inputs[i]] = inputs_[i].fault();
    any = any || causes[graph.inputs[i]] != nullptr;
  }

  if (any) {
    for (graph::ValueId id = 0; id < graph.size(); ++id) {
      // The earliest failure is the one to report.
      for (const graph::ValueId input : graph[id].inputs) {
        if (causes[id] == nullptr) causes[id] = causes[input];
      }
      if (causes[id] != nullptr || graph[id].op != graph::Op::Guard) continue;
      const int64_t check = graph[id].attribute<int64_t>("check");
      if (failed[check] != 0) causes[id] = &graph.checks[check];
    }
    for (const graph::ValueId id : graph.outputs) {
      faults_.push_back(causes[id] != nullptr ? std::optional(*causes[id]) : std::nullopt);
    }
  }
  inputs_.clear();
  status_ = {};
  graph_ = nullptr;
}

void raise(const graph::Check& check) {
  TORCH_CHECK_INDEX(check.kind != graph::Check::Kind::Index, check.message);
  C10_THROW_ERROR(Error, check.message);
}

}  // namespace torch_ort::backend
