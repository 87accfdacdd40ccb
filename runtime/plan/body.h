#pragma once

#include <cstdint>
#include <vector>

#include "runtime/plan/fusion.h"
#include "runtime/plan/position.h"

namespace torch_ort::runtime::plan {

// One scalar value in a kernel.
struct Statement {
  enum class Kind : uint8_t {
    Load,       // from `buffer` at `position`
    Random,     // the number at `position` in the stream that the first two operands name
    Index,      // `position` itself
    Parameter,  // `size`, which is passed to the kernel
    Literal,    // `number`, in the source
    Compute,    // `op` of the operands; for a Guard, `number` is its check
    Reduce,     // `op` of the first operand over the reduced axes; ArgMax has an index too
  };

  Kind kind;
  graph::DType dtype;
  graph::Op op = graph::Op::Identity;
  std::vector<int> operands;
  Position position;
  BufferId buffer = 0;
  graph::Number number;
  graph::Dim size;
  uint64_t varies = 0;  // a bit for each axis of the domain that it depends on
  int pass = 0;         // how many passes over a row must end before it is known
};

struct Store {
  int statement;
  BufferId buffer;
  Position position;
  std::optional<int> condition;  // a statement that must be true for the store to happen
};

// What a kernel computes at each point of its domain, as straight-line code.
struct Body {
  Domain domain;
  std::vector<Statement> statements;
  std::vector<Store> stores;
};

// A graph with the decisions that the planner has made about it.
struct PlannedGraph {
  const graph::Graph& graph;
  const std::vector<Placement>& placements;
  const Fusion& fusion;
};

struct Write {
  graph::ValueId value;
  Placement to;
  // If the value is only a part of what is placed there: its positions among that one's elements.
  std::optional<StridedMap> part;
  graph::Shape whole;  // and that one's shape

  struct Indices {
    graph::ValueId value;
    int64_t axis;
    bool may_skip;  // an element whose index is negative
  };
  // Or each element's position along one axis of the whole. Along the others it keeps its own.
  std::optional<Indices> indices;
};

// The body of a kernel that computes the members of `group`, and loads every other anchor.
Body build_body(const PlannedGraph& planned, int group, Domain domain,
                const std::vector<Write>& writes);

}  // namespace torch_ort::runtime::plan
