#include "runtime/plan/memory.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "runtime/graph/size_queries.h"

namespace torch_ort::runtime::plan {
namespace {

using namespace graph;
using Home = Buffer::Home;

bool allocates_result(const Task& step, Op op, const Target& target) {
  const auto* call = std::get_if<LibraryCall>(&step);
  if (call == nullptr || call->routine) return false;
  const LibraryOp* entry = target.find(op);
  return op == Op::Extra || (entry != nullptr && entry->allocates_result);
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

void place_boundary(const Graph& graph, const std::vector<Placement>& placements, Memory& memory) {
  const auto place = [&](ValueId id, Home home, int64_t where) {
    memory.buffers[id] = {home, graph[id].op, where, nbytes(graph[id].type)};
  };
  for (int64_t i = 0; i < std::ssize(graph.outputs); ++i) {
    const ValueId output = graph.outputs[i];
    if (numel(graph[output].type) != 0) place(placements[output].buffer, Home::Output, i);
  }
  for (int64_t i = 0; i < std::ssize(graph.inputs); ++i) place(graph.inputs[i], Home::Input, i);
  for (int64_t i = 0; i < std::ssize(graph.scalars); ++i)
    place(graph.scalars[i], Home::Header, 8 * i);
  memory.buffers.back() = {Home::Header, Op::Guard, 8 * std::ssize(graph.scalars),
                           4 * std::ssize(graph.checks)};
}

// The steps around a call that needs the host are replayed apart from it and from each other, so
// what passes between them needs an address that all of them know.
void place_across_pieces(const std::vector<Task>& steps, Memory& memory) {
  std::set<BufferId> alive;
  for (size_t step = 0; step < steps.size(); ++step) {
    for (const BufferId id : memory.first_used[step]) {
      if (memory.buffers[id].home == Home::Library) alive.insert(id);
    }
    if (needs_host(steps[step])) {
      for (const BufferId id : std::exchange(alive, {})) memory.buffers[id].home = Home::Scratch;
    }
    for (const BufferId id : memory.last_used[step]) alive.erase(id);
  }
}

// A result that is written over its operand finds that memory in the cache.
void replace_operands(const Graph& graph, const Parts& parts, size_t step, Memory& memory) {
  std::map<BufferId, std::set<const Part*>> users;
  for (const Part& part : parts) {
    for (const auto* ids : {&part.reads, &part.writes}) {
      for (const BufferId id : *ids) users[id].insert(&part);
    }
  }
  const auto find_own = [&](const std::vector<BufferId>& ids) {
    std::set<BufferId> own;
    for (const BufferId id : ids) {
      if (memory.buffers[id].home == Home::Scratch && users[id].size() == 1) own.insert(id);
    }
    return own;
  };
  std::set<BufferId> ending = find_own(memory.last_used[step]);
  const std::set<BufferId> beginning = find_own(memory.first_used[step]);
  for (const Part& part : parts) {
    for (const BufferId result : part.writes) ending.erase(result);
    for (const BufferId result : part.writes) {
      Buffer& buffer = memory.buffers[result];
      if (!beginning.contains(result) || buffer.replaces) continue;
      const auto operand = std::ranges::find_if(part.reads, [&](BufferId id) {
        return ending.contains(id) && !part.crossing.contains({id, result}) &&
               info(graph[id].type.dtype).bytes == info(graph[result].type.dtype).bytes &&
               always_equal(memory.buffers[id].bytes, buffer.bytes);
      });
      if (operand == part.reads.end()) continue;
      buffer.replaces = *operand;
      ending.erase(*operand);
    }
  }
}

}  // namespace

Memory plan_memory(const Graph& graph, const std::vector<Placement>& placements,
                   const std::vector<Task>& steps, const Target& target) {
  Memory memory;
  memory.buffers.resize(graph.nodes.size() + 1);
  memory.first_used.resize(steps.size());
  memory.last_used.resize(steps.size());
  place_boundary(graph, placements, memory);

  std::map<BufferId, size_t> last_steps;
  for (size_t step = 0; step < steps.size(); ++step) {
    for (const BufferId id : buffers_of(steps[step])) {
      Buffer& buffer = memory.buffers[id];
      if (buffer.home == Home::Header) continue;
      if (last_steps.insert_or_assign(id, step).second) memory.first_used[step].push_back(id);
      if (buffer.home != Home::Unused) continue;
      const Node& node = graph[id];
      buffer = {allocates_result(steps[step], node.op, target) ? Home::Library : Home::Scratch,
                node.op, 0, nbytes(node.type)};
    }
  }
  for (const auto& [id, step] : last_steps) memory.last_used[step].push_back(id);
  place_across_pieces(steps, memory);
  for (size_t step = 0; step < steps.size(); ++step) {
    if (const auto* parts = std::get_if<Parts>(&steps[step]))
      replace_operands(graph, *parts, step, memory);
  }
  return memory;
}

std::vector<Lifetime> Memory::lifetimes(std::span<const int64_t> values) const {
  using Role = Lifetime::Role;
  std::vector<Lifetime> lives;
  std::map<BufferId, size_t> indices;
  for (int64_t step = 0; step < std::ssize(first_used); ++step) {
    for (const BufferId id : first_used[step]) {
      const Buffer& buffer = buffers[id];
      Role role = buffer.home == Home::Input ? Role::Input : Role::Intermediate;
      if (buffer.home == Home::Output) role = Role::Output;
      indices[id] = lives.size();
      lives.push_back({role, buffer.op, buffer.bytes.evaluate(values), step, step});
    }
    for (const BufferId id : last_used[step]) lives[indices[id]].last_step = step;
  }
  return lives;
}

int64_t Memory::saving(const std::vector<bool>& spent, std::span<const int64_t> values) const {
  int64_t outputs = 0;
  int64_t library = 0;
  int64_t freed = 0;
  int64_t library_peak = 0;
  int64_t peak = 0;
  for (size_t step = 0; step < first_used.size(); ++step) {
    for (const BufferId id : first_used[step]) {
      if (buffers[id].home == Home::Output) outputs += buffers[id].bytes.evaluate(values);
      if (buffers[id].home == Home::Library) library += buffers[id].bytes.evaluate(values);
    }
    library_peak = std::max(library_peak, library);
    peak = std::max(peak, outputs + library - freed);
    for (const BufferId id : last_used[step]) {
      const Buffer& buffer = buffers[id];
      if (buffer.home == Home::Library) library -= buffer.bytes.evaluate(values);
      if (buffer.home == Home::Input && spent[buffer.place]) freed += buffer.bytes.evaluate(values);
    }
  }
  return outputs + library_peak - peak;
}

}  // namespace torch_ort::runtime::plan
