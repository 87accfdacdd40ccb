#include "runtime/plan/donation.h"

#include <map>

namespace torch_ort::runtime::plan {
namespace {

struct Accesses {
  explicit Accesses(const std::vector<Task>& tasks) {
    for (size_t task = 0; task < tasks.size(); ++task) {
      if (const auto* call = std::get_if<LibraryCall>(&tasks[task])) {
        for (const TensorView& operand : call->operands) last_read[operand.placement.buffer] = task;
        for (const auto& [index, result] : call->results)
          first_written.emplace(result.placement.buffer, task);
        continue;
      }
      for (const Part& part : std::get<Parts>(tasks[task])) {
        for (const BufferId buffer : part.reads) last_read[buffer] = task;
        for (const BufferId buffer : part.writes) first_written.emplace(buffer, task);
      }
    }
  }

  std::map<BufferId, size_t> last_read;
  std::map<BufferId, size_t> first_written;
};

}  // namespace

Donations accept_donations(const graph::Graph& graph, const std::vector<Placement>& placements,
                           const Donations& offered, std::vector<Task>& tasks) {
  Accesses uses(tasks);
  Donations accepted;
  for (const Donation& donation : offered) {
    const BufferId input = graph.inputs[donation.input];
    const BufferId output = placements[graph.outputs[donation.output]].buffer;
    if (output == input) {
      accepted.push_back(donation);
      continue;
    }
    const auto writer = uses.first_written.find(output);
    if (writer == uses.first_written.end() || uses.last_read[input] > writer->second) continue;
    auto* parts = std::get_if<Parts>(&tasks[writer->second]);
    if (parts == nullptr || parts->size() > 1 || parts->front().crossing.contains({input, output}))
      continue;
    parts->front().writes.push_back(input);
    accepted.push_back(donation);
  }
  return accepted;
}

}  // namespace torch_ort::runtime::plan
