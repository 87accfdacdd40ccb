#include "runtime/ort/fused_kernel.h"

#include <algorithm>
#include <cstring>
#include <memory>

#include "runtime/ort/tile_ops.h"

namespace torch_ort::runtime::ort {
namespace {

using graph::DType;
using graph::Op;

constexpr int64_t kTile = 1024;
// It is not a power of two, so that the tiles do not compete for the same lines of the cache.
constexpr int64_t kTileBytes = kTile * 8 + 64;
// Waking a thread takes about as long as this many elements do.
constexpr int64_t kTaskSize = 65536;

bool is_supported(DType dtype) { return dtype == DType::Bool || graph::info(dtype).bytes >= 4; }
Op op_of(const Instruction& instruction) { return static_cast<Op>(instruction.op); }
DType dtype_of(const Instruction& instruction) { return static_cast<DType>(instruction.dtype); }
int64_t bytes_of(const Instruction& instruction) {
  return graph::info(dtype_of(instruction)).bytes;
}
bool is_reduction(Op op) { return kind_of(op) == graph::OpKind::Reduction; }

// A tile may hold several rows, or a piece of one.
void reduce_rows(Op op, const float* x, int64_t first, int64_t count, int64_t length,
                 Partial& partial, void* output) {
  int64_t row = first / length;
  for (int64_t done = first % length; count > 0; done = 0, ++row) {
    const int64_t taken = std::min(count, length - done);
    reduce_tile(op, x, done, taken, partial);
    if (done + taken < length) return;
    if (op == Op::ArgMax || op == Op::ArgMin) {
      static_cast<int64_t*>(output)[row] = partial.position;
    } else {
      static_cast<float*>(output)[row] = static_cast<float>(partial.value);
    }
    x += taken;
    count -= taken;
  }
}

}  // namespace

bool is_fusable(const graph::Node& node, const graph::TensorType& operand) {
  using enum Op;
  if (is_reduction(node.op)) {
    const graph::Ints& axes = node.attribute<graph::Ints>("axes");
    const bool is_trailing = axes.front() + std::ssize(axes) == std::ssize(operand.shape);
    return is_trailing && node.op != ReduceProd && operand.dtype == DType::Float32;
  }
  constexpr std::array kOps{Cast, Abs, Neg,   Sqrt, Relu,        Not,   IsNaN,
                            Add,  Sub, Mul,   Div,  Max,         Min,   And,
                            Or,   Xor, Equal, Less, LessOrEqual, Where, Philox};
  return std::ranges::count(kOps, node.op) != 0 && is_supported(node.type.dtype) &&
         is_supported(operand.dtype);
}

FusedRun::FusedRun(std::span<const Instruction> program, std::span<const int64_t> shape)
    : program_(program), shape_(shape) {
  for (const int64_t size : shape) total_ *= size;
  int64_t unit = 1;  // a task has whole rows
  for (const Instruction& instruction : program) {
    if (is_reduction(op_of(instruction))) unit = std::max(unit, row_length(instruction));
  }
  task_size_ = (kTaskSize + unit - 1) / unit * unit;
}

void FusedRun::add_input(const void* data, std::span<const int64_t> shape) {
  Input& input = inputs_.emplace_back(Input{static_cast<const char*>(data)});
  int64_t stride = 1;
  for (size_t back = 1; back <= shape_.size(); ++back) {
    const int64_t size = shape_[shape_.size() - back];
    if (size == 1) continue;
    const bool repeats = back > shape.size() || shape[shape.size() - back] == 1;
    if (!input.axes.empty() && (input.axes.back().stride == 0) == repeats) {
      input.axes.back().size *= size;
    } else {
      input.axes.push_back({size, repeats ? 0 : stride});
    }
    if (!repeats) stride *= size;
  }
  if (input.axes.empty()) input.axes.push_back({1, 1});
}

int64_t FusedRun::row_length(const Instruction& reduction) const {
  int64_t length = 1;
  for (const int64_t size : shape_.last(reduction.operands[1])) length *= size;
  return length;
}

graph::Ints FusedRun::shape_of(const Instruction& instruction) const {
  graph::Ints shape(shape_.begin(), shape_.end());
  if (is_reduction(op_of(instruction))) std::fill_n(shape.rbegin(), instruction.operands[1], 1);
  return shape;
}

void FusedRun::set_output(size_t index, void* data) {
  outputs_.resize(std::max(outputs_.size(), index + 1));
  outputs_[index] = static_cast<char*>(data);
}

// Elements that lie side by side are used where they are.
const void* FusedRun::load(const Input& input, int64_t bytes, int64_t first, int64_t count,
                           char* tile) {
  const Axis& inner = input.axes.front();
  for (int64_t done = 0; done < count;) {
    int64_t rest = first + done;
    const int64_t run = std::min(count - done, inner.size - rest % inner.size);
    const char* source = input.data;
    for (const auto& [size, stride] : input.axes) {
      source += rest % size * stride * bytes;
      rest /= size;
    }
    if (inner.stride == 0) {
      fill_tile(source, bytes, run, tile + done * bytes);
    } else if (run == count) {
      return source;
    } else {
      std::memcpy(tile + done * bytes, source, run * bytes);
    }
    done += run;
  }
  return tile;
}

void FusedRun::run_task(size_t task) const {
  const auto memory = std::make_unique_for_overwrite<char[]>((program_.size() + 1) * kTileBytes);
  char* const tiles = memory.get() + -reinterpret_cast<uintptr_t>(memory.get()) % 64;
  std::vector<const void*> values(program_.size());
  std::vector<Partial> partials(program_.size());

  const auto execute = [&](size_t index, int64_t first, int64_t count) {
    const Instruction& instruction = program_[index];
    const auto& [a, b, c] = instruction.operands;
    const Op op = op_of(instruction);
    char* const tile = tiles + index * kTileBytes;
    values[index] = tile;
    if (op == Op::Input) {
      values[index] = load(inputs_[a], bytes_of(instruction), first, count, tile);
    } else if (op == Op::Constant) {
      fill_tile(&a, bytes_of(instruction), count, tile);
    } else if (op == Op::Where && program_[a].is_uniform != 0 && instruction.output < 0) {
      values[index] = values[*static_cast<const char*>(values[a]) != 0 ? b : c];
    } else if (is_reduction(op)) {
      reduce_rows(op, static_cast<const float*>(values[a]), first, count, row_length(instruction),
                  partials[index], outputs_[instruction.output]);
    } else {
      const TileOperands operands{dtype_of(program_[op == Op::Where ? c : a]),
                                  {values[a], values[b], values[c]}};
      compute_tile(op, dtype_of(instruction), operands, first, count, tile);
    }
  };

  const int64_t begin = static_cast<int64_t>(task) * task_size_;
  const int64_t end = std::min(begin + task_size_, total_);
  for (int64_t first = begin; first < end; first += kTile) {
    const int64_t count = std::min(kTile, end - first);
    for (size_t index = 0; index < program_.size(); ++index) {
      if (first == begin || program_[index].is_uniform == 0) execute(index, first, count);
    }
    store(values, first, count);
  }
}

// Only now, since an output may lie over an input that the tile's ops had yet to read.
void FusedRun::store(const std::vector<const void*>& values, int64_t first, int64_t count) const {
  for (size_t index = 0; index < program_.size(); ++index) {
    const Instruction& instruction = program_[index];
    if (instruction.output < 0 || is_reduction(op_of(instruction))) continue;
    const int64_t bytes = bytes_of(instruction);
    std::memcpy(outputs_[instruction.output] + first * bytes, values[index], count * bytes);
  }
}

}  // namespace torch_ort::runtime::ort
