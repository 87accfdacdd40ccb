#pragma once

#include <compare>
#include <optional>
#include <variant>
#include <vector>

#include "runtime/plan/domain.h"

namespace torch_ort::runtime::plan {

// Which element of a value a kernel is at, as a function of the kernel's coordinates. Elements are
// counted in row-major order, so a Reshape leaves a position as it is.
struct Position {
  // A statement whose value is from 0 up to `length`, such as an index that was loaded.
  struct Term {
    int statement;
    int64_t step;
    int64_t length;

    auto operator<=>(const Term&) const = default;
  };

  int64_t offset = 0;
  graph::Ints steps;  // one for each axis of the domain
  std::vector<Term> terms;

  auto operator<=>(const Position&) const = default;
};

// The position that counts along the kept axes, the reduced ones, or both.
Position counting(const Domain& domain, bool kept, bool reduced);

// A function from row-major positions in some shape to positions elsewhere.
struct StridedMap {
  struct Axis {
    int64_t size;
    int64_t stride;
    int64_t unit;  // the row-major stride
  };

  StridedMap(const graph::Ints& sizes, const graph::Ints& strides, int64_t offset);

  std::vector<Axis> axes;  // as few as can be, innermost first
  int64_t offset;
};

// A request to make two axes out of one of the domain.
struct Split {
  size_t axis;
  int64_t inner_size;
};

// Applies a map without division, if that can be done. If it takes a finer domain, says which.
std::variant<std::monostate, Position, Split> map_affinely(const StridedMap& map,
                                                           const Position& position,
                                                           const Domain& domain);

}  // namespace torch_ort::runtime::plan
