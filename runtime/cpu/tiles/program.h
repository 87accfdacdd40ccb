#pragma once

// The instructions of a body, in order. They run for each unit, which is a tile's worth of the kept
// axes:
//
//   for each pass:
//     `before`
//     for each tile along the reduced axes: `inside`
//
// A pointwise body has one pass, with nothing inside. So is the last pass of a reduction, which
// stores the values of its rows.
//
// A value that is the same for many tiles has a register to itself, and is computed only when one
// of its axes moves. A later pass computes again what it needs of an earlier one, unless the
// reduced axes fit one tile.

#include "runtime/cpu/tiles/operations.h"

namespace torch_ort::runtime::cpu {

struct TileProgram {
  // Triggers that are no axis.
  static constexpr uint64_t kAtStart = uint64_t{1} << 63;
  static constexpr uint64_t kAlways = uint64_t{1} << 62;

  struct Register {
    Form form;
    int64_t item_bytes;
  };

  struct Accumulator {
    int slot;
    decltype(Reducer::merge) merge;
  };

  struct Pass {
    std::vector<Instruction> before;
    std::vector<Instruction> inside;
    std::vector<Accumulator> accumulators;
  };

  TileProgram(const plan::Body& body, plan::BufferId status);
  size_t bytes_held() const;

  graph::Shape sizes;
  std::vector<size_t> kept;
  std::vector<size_t> reduced;
  std::vector<Access> accesses;
  std::vector<Register> registers;
  std::vector<Pass> passes;
  // The accesses that are prefetched for the next tile. Otherwise the first instruction would wait
  // for memory, and memory would be idle during the others.
  std::vector<int> streams;
  size_t value_count = 0;
  int64_t steps_per_element = 0;  // how many instructions run on whole tiles
  int64_t most_columns = 0;       // of a tile
  int64_t most_elements = 0;
};

}  // namespace torch_ort::runtime::cpu
