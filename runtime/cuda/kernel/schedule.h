#pragma once

#include <cstdint>
#include <set>
#include <vector>

#include "runtime/cuda/device/driver.h"
#include "runtime/plan/body.h"

namespace torch_ort::runtime::cuda {

// A Geometry, before the sizes are known.
struct Grid {
  graph::Dim blocks;
  graph::Dim threads_x;
  graph::Dim threads_y;
  int64_t shared_bytes = 0;

  Geometry evaluate(std::span<const int64_t> values) const {
    return {blocks.evaluate(values), threads_x.evaluate(values), threads_y.evaluate(values),
            shared_bytes};
  }
};

// A transpose's tile has this many vectors along the inner axis, and elements along the tiled one.
inline constexpr int64_t kTileVectors = 8;
inline constexpr int64_t kTileHeight = 32;
// How many accumulators of a row its threads may combine at once.
inline constexpr size_t kMostCombined = 32;

// The aligned vectors that a row may reach into, wherever it starts.
inline graph::Dim most_vectors(const graph::Dim& length, int64_t lanes) {
  return divide_up(length + (lanes - 1), lanes);
}

// How a body's domain is spread over threads.
struct Schedule {
  enum class Family : uint8_t {
    Pointwise,  // a thread for each vector of elements
    Rows,       // neighbouring threads share a row, which is contiguous
    Columns,    // neighbouring threads have neighbouring rows, and those in y share one
  };

  Family family = Family::Pointwise;
  std::vector<size_t> kept;  // the domain's axes, outermost in memory first
  std::vector<size_t> reduced;
  int64_t lanes = 1;          // the elements that a thread takes at once, along the inner axis
  int64_t unrolled = 1;       // the turns of a loop over columns whose loads are issued together
  bool wide_indices = false;  // whether 32 bits are too few
  int64_t threads = 0;        // of a block
  Grid grid;
  // The body's positions at which the lanes are next to each other in memory, and aligned.
  std::set<const plan::Position*> vectors;
  // If the inner axis is not whole vectors: the position whose alignment decides where they start
  // in each row. The elements before the first and after the last are taken one by one.
  const plan::Position* ragged = nullptr;
  // For a transpose, the axis along which an operand is contiguous. A block then takes a tile.
  std::optional<size_t> tiled_axis;
  // Whether a row stays in registers from pass to pass. It then has at most `unrolled` turns.
  bool is_resident = false;

  // The axis that changes fastest within a thread. There is none if the domain is one point.
  std::optional<size_t> inner_axis() const;
  bool is_vector(const plan::Position& position) const { return vectors.contains(&position); }
};

Schedule make_schedule(const plan::Body& body);

}  // namespace torch_ort::runtime::cuda
