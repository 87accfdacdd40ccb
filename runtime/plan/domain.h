#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "runtime/graph/dim.h"

namespace torch_ort::runtime::plan {

// The axes that a kernel iterates over, outermost first. The kept axes count its rows. A pointwise
// kernel has no reduced axes.
struct Domain {
  struct Axis {
    graph::Dim size;
    bool reduced;
  };

  // The axes of `full`, where those that `kept` lacks or has as 1 are reduced. Neighbours of one
  // kind are merged, so equal domains mean equal ways of reducing or broadcasting.
  static Domain between(const graph::Shape& full, const graph::Shape& kept);

  graph::Dim rows() const;
  graph::Dim columns() const;
  graph::Dim total() const { return rows() * columns(); }
  bool reduces() const;

  std::vector<Axis> axes;
};

bool always_equal(const Domain& a, const Domain& b);

// The domain of one kernel that does the work of both, if there is one.
std::optional<Domain> join(const Domain& a, const Domain& b);

}  // namespace torch_ort::runtime::plan
