#include "runtime/plan/scratch.h"

#include <bit>
#include <map>
#include <set>
#include <utility>

namespace torch_ort::runtime::plan {
namespace {

constexpr int64_t kAlignment = 256;  // what cuBLAS and cuDNN like best
constexpr int64_t kLargeBytes = 1 << 20;

int64_t padded(int64_t bytes) { return (bytes / kAlignment + 1) * kAlignment; }

// A size that moves is rounded up, so that its neighbours seldom do. Replays depend on them.
int64_t with_room(int64_t bytes) {
  const auto power = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(bytes)));
  if (power < kLargeBytes) return power;
  const int64_t unit = power / 32;
  return (bytes + unit - 1) / unit * unit;
}

// Hands out the smallest gap that is large enough, or else grows.
class Arena {
 public:
  int64_t allocate(int64_t length) {
    const auto fit = by_length_.lower_bound({length, 0});
    if (fit == by_length_.end()) {
      const int64_t start = take_gap_before(end_);
      end_ = start + length;
      return start;
    }
    const auto [available, start] = *fit;
    remove_gap(by_start_.find(start));
    if (available > length) add_gap(start + length, available - length);
    return start;
  }

  void free(int64_t start, int64_t length) {
    int64_t end = start + length;
    if (const auto next = by_start_.find(end); next != by_start_.end()) {
      end += next->second;
      remove_gap(next);
    }
    start = take_gap_before(start);
    add_gap(start, end - start);
  }

  int64_t end() const { return end_; }

 private:
  using Gaps = std::map<int64_t, int64_t>;

  void add_gap(int64_t start, int64_t length) {
    by_start_.emplace(start, length);
    by_length_.emplace(length, start);
  }

  void remove_gap(Gaps::iterator gap) {
    by_length_.erase({gap->second, gap->first});
    by_start_.erase(gap);
  }

  // Removes the gap that ends at `end` and returns its start, or returns `end` if there is none.
  int64_t take_gap_before(int64_t end) {
    auto gap = by_start_.lower_bound(end);
    if (gap == by_start_.begin()) return end;
    const auto [start, length] = *--gap;
    if (start + length != end) return end;
    remove_gap(gap);
    return start;
  }

  Gaps by_start_;
  std::set<std::pair<int64_t, int64_t>> by_length_;
  int64_t end_ = 0;
};

}  // namespace

Scratch assign_scratch(const Memory& memory, std::span<const int64_t> values) {
  // A small buffer in the gap that a large one has left would keep the next large one out.
  Arena small;
  Arena large;
  const auto arena = [&](int64_t length) -> Arena& { return length < kLargeBytes ? small : large; };
  Scratch scratch{graph::Ints(memory.buffers.size())};
  graph::Ints held(memory.buffers.size());  // the bytes that each buffer has to give back
  small.allocate(padded(memory.header_bytes()));
  std::vector<BufferId> in_large;
  for (size_t step = 0; step < memory.first_used.size(); ++step) {
    for (const BufferId id : memory.first_used[step]) {
      const Buffer& buffer = memory.buffers[id];
      if (buffer.home != Buffer::Home::Scratch) continue;
      if (buffer.replaces) {
        held[id] = std::exchange(held[*buffer.replaces], 0);
        scratch.offsets[id] = scratch.offsets[*buffer.replaces];
      } else {
        const int64_t bytes = buffer.bytes.evaluate(values);
        held[id] = padded(buffer.bytes.is_number() ? bytes : with_room(bytes));
        scratch.offsets[id] = arena(held[id]).allocate(held[id]);
      }
      if (held[id] >= kLargeBytes) in_large.push_back(id);
    }
    for (const BufferId id : memory.last_used[step]) {
      if (held[id] != 0) arena(held[id]).free(scratch.offsets[id], held[id]);
    }
  }
  for (const BufferId id : in_large) scratch.offsets[id] += small.end();
  scratch.bytes = small.end() + large.end();
  return scratch;
}

}  // namespace torch_ort::runtime::plan
