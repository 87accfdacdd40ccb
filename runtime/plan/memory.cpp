#include "runtime/plan/memory.h"

#include <map>

namespace torch_ort::runtime::plan {
namespace {

using namespace graph;
using Home = Buffer::Home;

constexpr int64_t kScratchAlignment = 256;  // what cuBLAS and cuDNN like best

bool allocates_result(Op op, const Target& target) {
  const LibraryOp* call = target.find(op);
  return op == Op::Extra || (call != nullptr && call->allocates_result);
}

std::vector<BufferId> buffers_of(const Task& step) {
  std::vector<BufferId> buffers;
  if (const auto* parts = std::get_if<Parts>(&step)) {
    for (const Part& part : *parts) {
      buffers.insert(buffers.end(), part.reads.begin(), part.reads.end());
      buffers.insert(buffers.end(), part.writes.begin(), part.writes.end());
    }
    return buffers;
  }
  const auto& call = std::get<LibraryCall>(step);
  for (const TensorView& operand : call.operands) buffers.push_back(operand.placement.buffer);
  for (const auto& [index, result] : call.results) buffers.push_back(result.placement.buffer);
  return buffers;
}

// Hands out the first gap that is large enough.
class Arena {
 public:
  int64_t allocate(int64_t bytes) {
    const int64_t length = (bytes / kScratchAlignment + 1) * kScratchAlignment;
    int64_t start = 0;
    for (const auto& [taken, end] : taken_) {
      if (taken - start >= length) break;
      start = end;
    }
    taken_.emplace(start, start + length);
    peak_ = std::max(peak_, start + length);
    return start;
  }

  void free(int64_t start) { taken_.erase(start); }
  int64_t peak() const { return peak_; }

 private:
  std::map<int64_t, int64_t> taken_;
  int64_t peak_ = 0;
};

void place_boundary(const Graph& graph, const std::vector<Placement>& placements, Memory& memory) {
  const auto place = [&](ValueId id, Home home, int64_t where) {
    memory.buffers[id] = {home, where, byte_count(graph[id].type)};
  };
  for (int64_t i = 0; i < std::ssize(graph.inputs); ++i) place(graph.inputs[i], Home::Input, i);
  for (int64_t i = 0; i < std::ssize(graph.scalars); ++i)
    place(graph.scalars[i], Home::Scratch, 8 * i);
  for (int64_t i = 0; i < std::ssize(graph.outputs); ++i) {
    const ValueId output = graph.outputs[i];
    if (element_count(graph[output].type) != 0) place(placements[output].buffer, Home::Output, i);
  }
  memory.buffers.back() = {Home::Scratch, 8 * std::ssize(graph.scalars),
                           4 * std::ssize(graph.checks)};
}

// Once the boundary is placed. The scalars and the status are left out.
std::map<BufferId, Lifetime> find_lifetimes(const Graph& graph, const std::vector<Task>& steps,
                                            const Memory& memory) {
  using Role = Lifetime::Role;
  std::map<BufferId, Lifetime> lives;
  for (int64_t step = 0; step < std::ssize(steps); ++step) {
    for (const BufferId id : buffers_of(steps[step])) {
      const Home home = memory.buffers[id].home;
      if (home == Home::Scratch) continue;
      Lifetime life{Role::Intermediate, graph[id].op, byte_count(graph[id].type), step, step};
      if (home != Home::Unused) life.role = home == Home::Input ? Role::Input : Role::Output;
      lives.try_emplace(id, life).first->second.last_step = step;
    }
  }
  return lives;
}

}  // namespace

Memory plan_memory(const Graph& graph, const std::vector<Placement>& placements,
                   const std::vector<Task>& steps, const Target& target) {
  Memory memory;
  memory.last_used.resize(steps.size());
  memory.buffers.resize(graph.nodes.size() + 1);
  place_boundary(graph, placements, memory);
  Arena arena;
  arena.allocate(memory.status().place + memory.status().bytes);

  std::vector<std::vector<BufferId>> dying(steps.size());
  for (const auto& [id, life] : find_lifetimes(graph, steps, memory)) {
    memory.lifetimes.push_back(life);
    if (life.role == Lifetime::Role::Intermediate) dying[life.last_step].push_back(id);
  }

  for (size_t step = 0; step < steps.size(); ++step) {
    for (const BufferId id : buffers_of(steps[step])) {
      if (memory.buffers[id].home != Home::Unused) continue;
      const int64_t bytes = byte_count(graph[id].type);
      memory.buffers[id] = allocates_result(graph[id].op, target)
                               ? Buffer{Home::Library, 0, bytes}
                               : Buffer{Home::Scratch, arena.allocate(bytes), bytes};
    }
    for (const BufferId id : dying[step]) {
      if (memory.buffers[id].home == Home::Library) {
        memory.last_used[step].push_back(id);
      } else {
        arena.free(memory.buffers[id].place);
      }
    }
  }
  memory.scratch_bytes = arena.peak();
  return memory;
}

}  // namespace torch_ort::runtime::plan
