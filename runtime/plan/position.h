#pragma once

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
    graph::Dim step;
    graph::Dim length;
  };

  graph::Dim offset;
  graph::Shape steps;  // one for each axis of the domain
  std::vector<Term> terms;
};

bool always_equal(const Position& a, const Position& b);

// The position that counts along the kept axes, the reduced ones, or both.
Position counting(const Domain& domain, bool kept, bool reduced);

// A function from row-major positions in some shape to positions elsewhere.
struct StridedMap {
  struct Axis {
    graph::Dim size;
    graph::Dim stride;
    graph::Dim unit;  // the row-major stride
  };

  StridedMap(const graph::Shape& sizes, const graph::Shape& strides, graph::Dim offset);

  std::vector<Axis> axes;  // as few as can be, innermost first
  graph::Dim offset;
};

// A request to make two axes out of one of the domain.
struct Split {
  size_t axis;
  graph::Dim inner_size;
};

// Applies a map without division, if that can be done. If it takes a finer domain, says which.
std::variant<std::monostate, Position, Split> map_affinely(const StridedMap& map,
                                                           const Position& position,
                                                           const Domain& domain);

// The axis of the domain that moves a position by 1, and how many of its steps at a time are sure
// to stay within the map's first axis. Nothing if those are few.
std::optional<Split> find_run(const StridedMap& map, const Position& position,
                              const Domain& domain);

}  // namespace torch_ort::runtime::plan
