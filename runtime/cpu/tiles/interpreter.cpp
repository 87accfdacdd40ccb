#include "runtime/cpu/tiles/interpreter.h"

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "runtime/cpu/kernels/workspace.h"
#include "runtime/cpu/tiles/program.h"

namespace torch_ort::runtime::cpu {
namespace {

using Numbers = c10::SmallVector<int64_t, 8>;
using Axes = std::vector<size_t>;

constexpr uint64_t kEverything = ~uint64_t{0};
constexpr int64_t kPageBytes = 4096;      // a core's prefetcher stays within one
constexpr int64_t kElementsPerCycle = 6;  // of one instruction, with its share of memory's delays

// A program at one set of sizes and addresses.
struct Job {
  Job(const TileProgram& program, std::span<const int64_t> values,
      std::span<const int64_t> addresses)
      : program(program) {
    for (const graph::Dim& size : program.sizes) sizes.push_back(size.evaluate(values));
    for (const auto& [buffer, offset, steps, stream_bytes] : program.accesses) {
      accesses.push_back(buffer ? addresses[*buffer] : 0);
      accesses.push_back(offset.evaluate(values));
      for (const graph::Dim& step : steps) accesses.push_back(step.evaluate(values));
    }
    for (const int64_t size : sizes) elements *= size;
    threads = threads_for(elements * (program.steps_per_element + 1) / kElementsPerCycle);
    choose_tile();
    choose_streams();
    for (const TileProgram::Register& each : program.registers) {
      offsets.push_back(register_bytes);
      // Registers that lie whole pages apart would compete for the same lines of the cache.
      register_bytes += round_up(capacity(each) * each.item_bytes, kCacheLine) | kCacheLine;
    }
    // The caller gets it for all threads, so that none can fail when another has begun to write.
    const auto tile_bytes = static_cast<int64_t>(program.value_count * sizeof(Tile<void>));
    worker_bytes = round_up(register_bytes + tile_bytes, kPageBytes);
    memory = static_cast<std::byte*>(thread_memory((threads + 1) * worker_bytes));
    memory += -reinterpret_cast<uintptr_t>(memory) % kPageBytes;
  }

  void choose_tile() {
    const auto extent = [](int64_t size, int64_t most, int64_t multiple) {
      return size <= most ? std::max<int64_t>(size, 1) : even_part(size, most, multiple);
    };
    tile.assign(sizes.size(), 1);
    tile.back() = extent(sizes.back(), program.most_columns, 16);
    const int64_t most_elements = std::min(program.most_elements, divide_up(elements, threads));
    const int64_t most_rows = std::max<int64_t>(most_elements / tile.back(), 1);
    tile.end()[-2] = extent(sizes.end()[-2], most_rows, most_rows < 16 ? 1 : 16);
  }

  // Only a job that outgrows the second-level cache has any.
  void choose_streams() {
    if (elements * 2 < threads * cached_floats()) return;
    const Axes& fastest = count_tiles(program.reduced) == 1 ? program.kept : program.reduced;
    for (const int index : program.streams) {
      const int64_t* steps = &accesses[index * (sizes.size() + 2) + 2];
      const auto moves = [&](size_t axis) { return steps[axis] != 0 && sizes[axis] > tile[axis]; };
      const int64_t rows = steps[sizes.size() - 2] == 0 ? 1 : tile.end()[-2];
      const bool is_one_piece = rows == 1 || steps[sizes.size() - 2] == tile.back();
      if (!is_one_piece || std::ranges::none_of(fastest, moves)) continue;
      const int64_t item_bytes = program.accesses[index].stream_bytes;
      const int64_t lines = divide_up(rows * tile.back() * item_bytes, kCacheLine);
      streams.push_back(
          {steps - 2, item_bytes, lines, divide_up(lines, program.steps_per_element)});
    }
  }

  int64_t capacity(const TileProgram::Register& each) const {
    return (each.form.has_rows ? tile.end()[-2] : 1) * (each.form.has_columns ? tile.back() : 1);
  }

  int64_t count_tiles(const Axes& axes) const {
    int64_t count = 1;
    for (const size_t axis : axes) count *= divide_up(sizes[axis], tile[axis]);
    return count;
  }

  struct Stream {
    const int64_t* access;
    int64_t item_bytes;
    int64_t lines;  // of the cache, in one tile
    int64_t lines_per_instruction;
  };

  const TileProgram& program;
  c10::SmallVector<Stream, 8> streams;
  Numbers sizes;
  Numbers tile;  // its extent along each axis
  int64_t elements = 1;
  int64_t threads;
  c10::SmallVector<int64_t, 128> accesses;
  c10::SmallVector<int64_t, 32> offsets;  // of the registers
  int64_t register_bytes = 0;
  int64_t worker_bytes;
  std::byte* memory;
};

// One thread's way through some tiles.
class Worker {
 public:
  Worker(const Job& job, int64_t thread)
      : job_(job), upcoming_(job.streams.size()), coordinates_(job.sizes.size()) {
    memory_ = job.memory + thread * job.worker_bytes;
    for (const int64_t offset : job.offsets) registers_.push_back(memory_ + offset);
    frame_ = {reinterpret_cast<Tile<void>*>(memory_ + job.register_bytes), registers_.data(),
              job.accesses.data(), coordinates_.data(), std::ssize(coordinates_)};
    for (const size_t axis : job.program.reduced) {
      reduced_ |= uint64_t{1} << axis;
      if (job.sizes[axis] > job.tile[axis]) revisited_ |= uint64_t{1} << axis;
    }
  }

  void run_units(int64_t begin, int64_t end) {
    const TileProgram& program = job_.program;
    const int64_t tiles = job_.count_tiles(program.reduced);
    seek(program.kept, begin);
    uint64_t moved = kEverything;
    for (int64_t unit = begin; unit < end; ++unit) {
      if (revisited_ == 0) locate_next_tile(program.kept);
      for (const TileProgram::Pass& pass : program.passes) {
        execute(pass.before, moved);
        // A repeat has only reduced axes as its trigger.
        if (!pass.inside.empty()) run_tiles(pass, tiles, (moved & ~reduced_) | revisited_);
      }
      moved = advance(program.kept);
    }
  }

  // Does one pass over some tiles of a unit. `totals` is a copy of the registers, which has the
  // accumulators of the earlier passes. This pass's go to `partial`.
  void run_piece(int64_t unit, size_t pass, int64_t begin, int64_t end, const std::byte* totals,
                 std::byte* partial) {
    const auto& passes = job_.program.passes;
    seek(job_.program.kept, unit);
    seek(job_.program.reduced, begin);
    for (size_t earlier = 0; earlier < pass; ++earlier) {
      execute(passes[earlier].before, kEverything);
      copy_accumulators(passes[earlier], totals, memory_);
    }
    execute(passes[pass].before, kEverything);
    run_tiles(passes[pass], end - begin, kEverything);
    copy_accumulators(passes[pass], memory_, partial);
  }

 private:
  void copy_accumulators(const TileProgram::Pass& pass, const std::byte* from,
                         std::byte* to) const {
    for (const auto [slot, merge] : pass.accumulators) {
      const TileProgram::Register& each = job_.program.registers[slot];
      std::memcpy(to + job_.offsets[slot], from + job_.offsets[slot],
                  job_.capacity(each) * each.item_bytes);
    }
  }

  // Where each stream will be after advance(axes).
  void locate_next_tile(const Axes& axes) {
    Upcoming* upcoming = upcoming_.data();
    for (const Job::Stream& stream : job_.streams) {
      const int64_t* steps = stream.access + 2;
      int64_t first =
          std::inner_product(coordinates_.begin(), coordinates_.end(), steps, stream.access[1]);
      for (size_t i = axes.size(); i-- > 0;) {
        const size_t axis = axes[i];
        const bool wraps = coordinates_[axis] + job_.tile[axis] >= job_.sizes[axis];
        first += (wraps ? -coordinates_[axis] : job_.tile[axis]) * steps[axis];
        if (!wraps) break;
      }
      upcoming->next = stream.access[0] + first * stream.item_bytes;
      upcoming->end = upcoming->next + stream.lines * kCacheLine;
      upcoming++->share = stream.lines_per_instruction * kCacheLine;
    }
  }

  void prefetch_a_share() {
    for (auto& [next, end, share] : upcoming_) {
      const int64_t stop = std::min(end, next + share);
      for (int64_t line = next; line < stop; line += kCacheLine)
        __builtin_prefetch(reinterpret_cast<const void*>(line));  // NOLINT(*-no-int-to-ptr)
      next = stop;
    }
  }

  void seek(const Axes& axes, int64_t index) {
    for (size_t i = axes.size(); i-- > 0;) {
      const int64_t count = divide_up(job_.sizes[axes[i]], job_.tile[axes[i]]);
      coordinates_[axes[i]] = index % count * job_.tile[axes[i]];
      index /= count;
    }
  }

  // Goes to the next tile, or from the last to the first. Returns the axes that have moved.
  uint64_t advance(const Axes& axes) {
    uint64_t moved = 0;
    for (size_t i = axes.size(); i-- > 0;) {
      const size_t axis = axes[i];
      if (job_.sizes[axis] <= job_.tile[axis]) continue;
      moved |= uint64_t{1} << axis;
      coordinates_[axis] += job_.tile[axis];
      if (coordinates_[axis] < job_.sizes[axis]) break;
      coordinates_[axis] = 0;
    }
    return moved;
  }

  void run_tiles(const TileProgram::Pass& pass, int64_t count, uint64_t moved) {
    for (int64_t tile = 0; tile < count; ++tile) {
      if (revisited_ != 0) locate_next_tile(job_.program.reduced);
      execute(pass.inside, moved);
      moved = advance(job_.program.reduced);
    }
  }

  void execute(const std::vector<Instruction>& instructions, uint64_t moved) {
    const auto extent = [&](size_t axis) {
      return std::min(job_.tile[axis], job_.sizes[axis] - coordinates_[axis]);
    };
    frame_.whole = {extent(coordinates_.size() - 2), extent(coordinates_.size() - 1)};
    moved |= TileProgram::kAlways;
    for (const Instruction& instruction : instructions) {
      if ((instruction.trigger & moved) == 0) continue;
      prefetch_a_share();
      instruction.run(instruction, frame_);
    }
  }

  // What is left to prefetch of a stream's next tile, as addresses.
  struct Upcoming {
    int64_t next = 0;
    int64_t end = 0;
    int64_t share = 0;
  };

  const Job& job_;
  c10::SmallVector<Upcoming, 8> upcoming_;
  Numbers coordinates_;
  std::byte* memory_;
  c10::SmallVector<void*, 32> registers_;
  Frame frame_{};
  uint64_t reduced_ = 0;
  uint64_t revisited_ = 0;  // the reduced axes that take more than one tile
};

// With too few units for the threads, each takes a piece of the reduced axes. The threads then meet
// after every pass.
void run_in_pieces(const Job& job, int64_t units, int64_t tiles) {
  const int64_t pieces = std::min(job.threads, tiles);
  const Workspace saved(units * pieces * job.register_bytes / 4);
  const auto registers_of = [&](int64_t unit, int64_t piece) {
    return reinterpret_cast<std::byte*>(saved.data()) +
           (unit * pieces + piece) * job.register_bytes;
  };
  const auto& passes = job.program.passes;
  for (size_t pass = 0; pass + 1 < passes.size(); ++pass) {
    share_out(pieces, pieces, [&](int64_t first, int64_t end) {
      Worker worker(job, first);
      for (int64_t piece = first; piece < end; ++piece) {
        for (int64_t unit = 0; unit < units; ++unit) {
          worker.run_piece(unit, pass, tiles * piece / pieces, tiles * (piece + 1) / pieces,
                           registers_of(unit, 0), registers_of(unit, piece));
        }
      }
    });
    for (int64_t unit = 0; unit < units; ++unit) {
      for (const auto [slot, merge] : passes[pass].accumulators) {
        for (int64_t piece = 1; piece < pieces; ++piece) {
          merge(registers_of(unit, 0) + job.offsets[slot],
                registers_of(unit, piece) + job.offsets[slot],
                job.capacity(job.program.registers[slot]));
        }
      }
    }
  }
  Worker worker(job, 0);
  for (int64_t unit = 0; unit < units; ++unit) {
    worker.run_piece(unit, passes.size() - 1, 0, 0, registers_of(unit, 0), nullptr);
  }
}

class Interpreter final : public Step {
 public:
  Interpreter(const plan::Body& body, plan::BufferId status) : program_(body, status) {}

  std::string_view name() const override {
    return program_.reduced.empty() ? "Pointwise" : "Reduction";
  }
  size_t bytes_held() const override { return program_.bytes_held(); }

  void run(std::span<const int64_t> sizes, std::span<const int64_t> addresses) const override {
    const Job job(program_, sizes, addresses);
    const int64_t units = job.count_tiles(program_.kept);
    const int64_t tiles = job.count_tiles(program_.reduced);
    if (units == 0) return;
    if (units % job.threads != 0 && units < 4 * job.threads && tiles > units) {
      return run_in_pieces(job, units, tiles);
    }
    balance(units, job.threads, [&](int64_t thread, int64_t begin, int64_t end) {
      Worker(job, thread).run_units(begin, end);
    });
  }

 private:
  TileProgram program_;
};

}  // namespace

std::unique_ptr<plan::Routine> interpret(const plan::Body& body, plan::BufferId status) {
  return std::make_unique<Interpreter>(body, status);
}

}  // namespace torch_ort::runtime::cpu
