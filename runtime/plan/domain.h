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
    int64_t size;
    bool reduced;

    bool operator==(const Axis&) const = default;
  };

  // The axes of `full`, where those that `kept` lacks or has as 1 are reduced. Neighbours of one
  // kind are merged, so equal domains mean equal ways of reducing or broadcasting.
  static Domain between(const graph::Ints& full, const graph::Ints& kept);

  int64_t rows() const;
  int64_t columns() const;
  int64_t total() const { return rows() * columns(); }
  bool reduces() const { return columns() > 1; }

  bool operator==(const Domain&) const = default;

  std::vector<Axis> axes;
};

// The domain of one kernel that does the work of both, if there is one.
std::optional<Domain> join(const Domain& a, const Domain& b);

}  // namespace torch_ort::runtime::plan
