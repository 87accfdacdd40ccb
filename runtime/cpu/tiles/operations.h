#pragma once

// A body's statements as instructions, before those have an order or registers.

#include <optional>

#include "runtime/cpu/kernels/dispatch.h"
#include "runtime/plan/body.h"

namespace torch_ort::runtime::cpu {

struct Access {
  std::optional<plan::BufferId> buffer;
  graph::Dim offset;
  graph::Shape steps;
  int64_t stream_bytes = 0;  // of an item, if a tile's rows are contiguous and no index moves them
};

struct Operation {
  enum class Role : uint8_t {
    Value,       // in a register
    Reference,   // to a value in memory
    Start,       // of an accumulator
    Accumulate,  // into its first operand
    Check,
    Store,  // of its second operand
  };

  Role role;
  Instruction instruction;  // its result and its operands are indices of operations
  uint64_t varies;          // a bit for each axis
  int pass;                 // how many passes must end before it can run
  int64_t item_bytes = 0;
  bool is_elementwise = false;  // and so can write its result over the memory of an operand
  bool can_be_direct = false;   // a store whose memory could stand in for its value's register
  decltype(Reducer::merge) merge = nullptr;
};

struct Operations {
  std::vector<Operation> list;  // each comes after its operands
  std::vector<Access> accesses;
};

Operations choose_operations(const plan::Body& body, plan::BufferId status);

}  // namespace torch_ort::runtime::cpu
