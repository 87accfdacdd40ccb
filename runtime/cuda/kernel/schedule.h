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

  // The axis that changes fastest within a thread. There is none if the domain is one point.
  std::optional<size_t> inner_axis() const;
  bool is_vector(const plan::Position& position) const { return vectors.contains(&position); }
};

Schedule make_schedule(const plan::Body& body);

}  // namespace torch_ort::runtime::cuda
