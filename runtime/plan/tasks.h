#pragma once

#include <map>
#include <set>
#include <variant>
#include <vector>

#include "runtime/plan/body.h"
#include "runtime/plan/origins.h"

namespace torch_ort::runtime::plan {

// One fused body, as the target runs it.
struct Part {
  std::unique_ptr<Routine> routine;
  graph::Dim bytes;  // that it loads and stores, with each element counted once
  std::vector<BufferId> reads;
  std::vector<BufferId> writes;
  // The pairs of a buffer that is read and one that is written which must not be the same memory.
  std::set<std::pair<BufferId, BufferId>> crossing;
  Origins origins;
  graph::Dim flops;  // of the library call that it stands for, if any
};

struct TensorView {
  graph::TensorType type;
  Placement placement;
};

struct LibraryCall {
  graph::Node node;
  std::vector<TensorView> operands;
  std::map<size_t, TensorView> results;  // by index: the first, and the extra ones that are needed
  bool is_in_place = false;              // its first result is in the memory of its first operand
  bool reads_on_host = false;
  graph::Dim bytes;  // of its operands and results
  graph::Dim flops;
  // Which scalars are the seed and the offset of its dropout. The host hands them to ATen.
  std::optional<std::pair<size_t, size_t>> draw;
  std::unique_ptr<Routine> routine;  // if the target has adopted it; that allocates no result
};

// Parts that do not depend on each other, even if they write the same buffer.
using Parts = std::vector<Part>;
using Task = std::variant<Parts, LibraryCall>;

inline bool needs_host(const Task& task) {
  const auto* call = std::get_if<LibraryCall>(&task);
  return call != nullptr && (call->draw || call->reads_on_host);
}

// The work of each group, in the groups' order.
std::vector<Task> make_tasks(const PlannedGraph& planned, const Target& target);

}  // namespace torch_ort::runtime::plan
