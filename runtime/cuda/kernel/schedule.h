#pragma once

#include <cstdint>
#include <vector>

#include "runtime/cuda/device/driver.h"
#include "runtime/plan/body.h"

namespace torch_ort::runtime::cuda {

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
  Geometry geometry;

  // The axis that changes fastest within a thread. There is none if the domain is one point.
  std::optional<size_t> inner_axis() const;
  // Whether the lanes at this position are next to each other in memory, and aligned.
  bool is_vector(const plan::Body& body, const plan::Position& position) const;
};

Schedule make_schedule(const plan::Body& body);

}  // namespace torch_ort::runtime::cuda
