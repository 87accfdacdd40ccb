#pragma once

// A fused body runs as a list of instructions. Each does one op on one tile, which is a few rows of
// the domain's last two axes, so the values between them stay in the first-level cache.

#include <array>
#include <cstddef>
#include <cstdint>

namespace torch_ort::runtime::cpu {

struct Frame;
struct Instruction;

using Run = void (*)(const Instruction& instruction, Frame& frame);

// Which of a tile's two axes a value varies along. It is computed once for all of the other.
struct Form {
  bool has_rows = false;
  bool has_columns = false;
};

struct Instruction {
  static constexpr int kNone = -1;

  struct Operands : std::array<int, 4> {
    Operands(int first = kNone, int second = kNone, int third = kNone, int fourth = kNone)
        : array{first, second, third, fourth} {}
  };

  Run run = nullptr;
  uint64_t trigger = 0;  // it runs when one of these axes has moved
  Form form;
  int result = kNone;
  int slot = kNone;         // the register of its result, unless that stays in memory
  int access = kNone;       // where it loads or stores, or the position that it counts
  int destination = kNone;  // the access that its result goes to, if that has no register
  Operands operands;
  int64_t bits = 0;  // of a literal
};

// A value's elements for the present tile. Those of one row are next to each other.
template <class T>
struct Tile {
  T* data;
  int64_t row_step;  // 0 if all rows are alike

  T* row(int64_t index) const { return data + index * row_step; }
};

// Where an access is at the present tile, in elements.
struct Spot {
  int64_t address;
  int64_t first;
  int64_t row_step;
  int64_t column_step;

  template <class T>
  Tile<T> tile() const {
    return {reinterpret_cast<T*>(address) + first, row_step};  // NOLINT(*-no-int-to-ptr)
  }
};

struct Extent {
  int64_t rows;
  int64_t columns;
};

// One thread's state.
struct Frame {
  Tile<void>* tiles;  // by value
  void* const* registers;
  const int64_t* accesses;  // for each: an address, an offset, and a step for each axis
  const int64_t* coordinates;
  int64_t rank;
  Extent whole;

  Extent extent(Form form) const {
    return {form.has_rows ? whole.rows : 1, form.has_columns ? whole.columns : 1};
  }

  Spot locate(const Instruction& instruction) const { return locate(instruction.access); }

  Spot locate(int index) const {
    const int64_t* access = accesses + index * (rank + 2);
    int64_t first = access[1];
    for (int64_t axis = 0; axis < rank; ++axis) first += coordinates[axis] * access[axis + 2];
    return {access[0], first, access[rank], access[rank + 1]};
  }

  template <class T>
  Tile<T> operand(const Instruction& instruction, size_t index) const {
    const Tile<void>& tile = tiles[instruction.operands[index]];
    return {static_cast<T*>(tile.data), tile.row_step};
  }

  template <class T>
  Tile<T> define(const Instruction& instruction, Tile<T> tile) const {
    tiles[instruction.result] = {tile.data, tile.row_step};
    return tile;
  }

  template <class T>
  Tile<T> result(const Instruction& instruction) const {
    if (instruction.slot == Instruction::kNone) {
      return define(instruction, locate(instruction.destination).tile<T>());
    }
    const Form form = instruction.form;
    return define<T>(instruction, {static_cast<T*>(registers[instruction.slot]),
                                   form.has_rows ? extent(form).columns : 0});
  }
};

}  // namespace torch_ort::runtime::cpu
