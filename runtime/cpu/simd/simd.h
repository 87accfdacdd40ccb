#pragma once

// What the files of this folder give to the table of kernels, and share with each other.

#include "runtime/cpu/kernels/dispatch.h"
#include "runtime/cpu/simd/vector.h"

namespace torch_ort::runtime::cpu::CPU_CAPABILITY {

// Calls `action` with a zero of the type.
template <class Action>
auto with_register_type(graph::DType dtype, const Action& action) {
  switch (register_type(dtype)) {
    case graph::DType::Int32: return action(int32_t{});
    case graph::DType::Int64: return action(int64_t{});
    case graph::DType::Float32: return action(float{});
    default: return action(double{});
  }
}

// An operand with an element for each column, or with one for the whole row.
template <class T, bool IsRepeated = false>
struct Operand : Tile<const T> {
  Operand(const Instruction& instruction, const Frame& frame, size_t index)
      : Tile<const T>(frame.operand<const T>(instruction, index)) {}

  bool continues_after(int64_t columns) const {
    return this->row_step == (IsRepeated ? 0 : columns);
  }
};

// Reads a repeated operand once, so that the loop need not read it again after each store.
template <class T, bool IsRepeated>
auto reader(const T* row) {
  if constexpr (IsRepeated) {
    return [value = *row](int64_t /*column*/) { return value; };
  } else {
    return [row](int64_t column) { return row[column]; };
  }
}

// The result may be the very memory of an operand, but never overlaps it otherwise.
template <class Result, class Function, class... Readers>
void fill_row(int64_t count, Result* result, Function function, Readers... readers) {
#pragma GCC ivdep
  for (int64_t i = 0; i < count; ++i) result[i] = static_cast<Result>(function(readers(i)...));
}

// Calls `action` with a count of elements, and with the result's and each operand's row. Rows that
// follow each other in all of them count as one.
template <class Result, class Action, class... Operands>
void for_each_row(const Instruction& instruction, const Frame& frame, const Action& action,
                  const Operands... operands) {
  auto [rows, columns] = frame.extent(instruction.form);
  const Tile<Result> result = frame.result<Result>(instruction);
  if (result.row_step == columns && (operands.continues_after(columns) && ...)) {
    columns *= std::exchange(rows, 1);
  }
  for (int64_t row = 0; row < rows; ++row) action(columns, result.row(row), operands.row(row)...);
}

// `function` takes a vector of each of these operands, which have floats and are not repeated.
template <size_t... Index, class Function>
void map_vectors(const Instruction& instruction, const Frame& frame, Function function) {
  const auto row = [&](int64_t count, float* result, const auto*... operands) {
    for_each_vector(count, [&](int64_t i, auto... lanes) {
      const auto get = [&](const float* operand) { return load(operand + i, lanes...); };
      store(result + i, function(get(operands)...), lanes...);
    });
  };
  for_each_row<float>(instruction, frame, row, Operand<float>(instruction, frame, Index)...);
}

Run compute(graph::Op op, graph::DType dtype, Repeated repeated);
Run transcendental(graph::Op op, graph::DType dtype, Repeated repeated);
Run logistic(Repeated repeated);
Run activate(Activation activation);
Run compute_pair(const Pair& pair, Repeated repeated);
Run spread(graph::DType dtype);
void check(const Instruction& instruction, Frame& frame);

Run convert(graph::DType from_register, graph::DType to);
Run load_tile(graph::DType dtype, Offsets offsets);
Run load_as_floats(graph::DType dtype, Offsets offsets);
Run refer(graph::DType dtype);
Run store_tile(graph::DType dtype, Offsets offsets);
void literal(const Instruction& instruction, Frame& frame);
void count_positions(const Instruction& instruction, Frame& frame);

Reducer reducer(const Reduction& reduction);

void draw_along(const Instruction& instruction, Frame& frame);
void draw_at(const Instruction& instruction, Frame& frame);

void copy_grid(Grid from, Grid to, Extent extent);
void copy_words(Grid from, Grid to, Extent extent, Arithmetic arithmetic, bool makes_unsigned);
void multiply_words(const BlockProduct& product);
void round_tokens(Elements from, int64_t token_step, const RoundedTokens& to);
void multiply_rounded(const CodedRows& rows, const RoundedTokens& tokens, float* sums, int64_t step,
                      float* result, int64_t result_step);
CodeKernels code_kernels();
void sum_bag(const Bag& bag);
void score_bag(const Bag& bag, float* products);
MatrixKernels matrix_kernels();
SoftmaxKernels softmax_kernels();
WinogradKernels winograd_kernels();
WindowKernels::Slider slider(int64_t taps, int64_t stride);
WindowKernels::Mixer mixer(int64_t width);
WindowKernels window_kernels();
CellKernels cell_kernels(bool is_lstm);

Kernels all_kernels();

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
