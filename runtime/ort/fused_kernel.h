#pragma once

// An interpreter for a run of elementwise ops, which may end in reductions over the last axes. It
// takes a tile of elements through every op while they are in the cache, so it reads and writes
// memory once, and there is nothing to compile. It computes as PyTorch does, NaN included.

#include <array>
#include <span>
#include <vector>

#include "runtime/graph/graph.h"

namespace torch_ort::runtime::ort {

// Only whole words, so that a program is also a list of integers.
struct Instruction {
  int64_t op;
  int64_t dtype;
  // Earlier instructions. An Input has its index here, a Constant its bits, and a reduction has
  // the number of its axes second.
  std::array<int64_t, 3> operands;
  int64_t is_uniform;  // whether every element is the same
  int64_t output;      // the output that it is stored in, or -1
};

// Whether an instruction can compute the node. `operand` is the type of its last input.
bool is_fusable(const graph::Node& node, const graph::TensorType& operand);

// One run of a program over every element of `shape`, to which the inputs broadcast.
class FusedRun {
 public:
  FusedRun(std::span<const Instruction> program, std::span<const int64_t> shape);

  void add_input(const void* data, std::span<const int64_t> shape);
  graph::Ints shape_of(const Instruction& instruction) const;
  void set_output(size_t index, void* data);

  // Tasks may run at the same time. An output may be an input of the whole shape.
  size_t task_count() const { return (total_ + task_size_ - 1) / task_size_; }
  void run_task(size_t task) const;

 private:
  struct Axis {
    int64_t size;
    int64_t stride;
  };

  struct Input {
    const char* data;
    std::vector<Axis> axes;  // innermost first, with neighbours merged where they can be
  };

  int64_t row_length(const Instruction& reduction) const;
  void store(const std::vector<const void*>& values, int64_t first, int64_t count) const;
  static const void* load(const Input& input, int64_t bytes, int64_t first, int64_t count,
                          char* tile);

  std::span<const Instruction> program_;
  std::span<const int64_t> shape_;
  int64_t total_ = 1;
  int64_t task_size_;
  std::vector<Input> inputs_;
  std::vector<char*> outputs_;
};

}  // namespace torch_ort::runtime::ort
