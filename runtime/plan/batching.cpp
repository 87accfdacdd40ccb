#include "runtime/plan/batching.h"

#include <algorithm>
#include <map>

namespace torch_ort::runtime::plan {
namespace {

bool can_join(const Parts& batch, const Part& part) {
  return part.routine->can_join(*batch.front().routine, batch.size());
}

class Batcher {
 public:
  void add(LibraryCall call) {
    steps_.emplace_back(std::move(call));
    after_last_call_ = steps_.size();
  }

  // A part never moves ahead of a library call, where it would only hold memory for longer.
  void add(Parts parts) {
    size_t earliest = after_last_call_;
    for (const Part& part : parts) {
      for (const BufferId id : part.reads) earliest = std::max(earliest, written_[id]);
      for (const BufferId id : part.writes)
        earliest = std::max({earliest, written_[id], read_[id]});
    }
    for (Part& part : parts) {
      const size_t step = step_for(part, earliest);
      for (const BufferId id : part.reads) read_[id] = std::max(read_[id], step + 1);
      for (const BufferId id : part.writes) written_[id] = std::max(written_[id], step + 1);
      std::get<Parts>(steps_[step]).push_back(std::move(part));
    }
  }

  std::vector<Task> take() { return std::move(steps_); }

 private:
  size_t step_for(const Part& part, size_t earliest) {
    for (size_t step = earliest; step < steps_.size(); ++step) {
      if (can_join(std::get<Parts>(steps_[step]), part)) return step;
    }
    steps_.emplace_back(Parts{});
    return steps_.size() - 1;
  }

  std::vector<Task> steps_;
  size_t after_last_call_ = 0;
  // One past the last step that wrote each buffer, and one past the last that read it.
  std::map<BufferId, size_t> written_;
  std::map<BufferId, size_t> read_;
};

}  // namespace

std::vector<Task> batch_tasks(std::vector<Task> tasks) {
  Batcher batcher;
  for (Task& task : tasks) std::visit([&](auto& held) { batcher.add(std::move(held)); }, task);
  return batcher.take();
}

}  // namespace torch_ort::runtime::plan
