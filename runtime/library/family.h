#pragma once

// A family of library calls is one file, which says what each call accepts and how it is made.

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "runtime/counters.h"
#include "runtime/executor.h"
#include "runtime/plan/target.h"

namespace torch_ort::runtime::library {

using Tensors = std::vector<at::Tensor>;

// What decides which of ATen's kernels takes a node.
struct Hardware {
  int capability = 0;  // such as 90; it is 0 where the CPU stands in for a GPU
  bool writes_results_directly = false;
  bool attends_by_cudnn = false;
  bool recurs_by_cudnn = false;
  bool is_cpu = false;  // for its own sake

  bool is_gpu() const { return capability != 0; }
  // Hopper and the Blackwell of data centres, for which ATen has kernels of their own.
  bool is_sm90_or_sm100() const { return capability / 10 == 9 || capability / 10 == 10; }
  bool is_gpu_before(int least) const { return is_gpu() && capability < least; }
};

struct Call {
  const graph::Node& node;
  Tensors operands;
  graph::Ints sizes;  // of its first result
  at::Tensor result;  // where to write that, unless the op allocates it
  bool is_capturing = false;
  std::optional<std::pair<int64_t, int64_t>> draw;  // a seed and an offset
  std::span<const int64_t> plan_sizes;              // with which to evaluate the sizes of the node
  Tensors placed;  // of an Aten node, by index: the results that have a place, such as outputs
};

struct Entry {
  plan::LibraryOp planning;
  Tensors (*run)(Call& call);
};

using Family = std::vector<Entry>;
using Layout = plan::LibraryOp::Layout;

// An `accept` that takes every node, and gives it this attribute if `is_wanted`.
inline decltype(plan::LibraryOp::accept) marking(std::string_view name, bool is_wanted) {
  if (!is_wanted) return nullptr;
  return [name](const graph::Graph& /*graph*/, const graph::Node& /*node*/, bool /*has_extras*/) {
    return graph::Attributes{{name, int64_t{1}}};
  };
}

// For kernels that load whole vectors from rows that they take to be contiguous and aligned.
inline at::Tensor with_aligned_rows(const at::Tensor& x) {
  constexpr int64_t kRowAlignment = 8;  // in elements
  const int64_t alignment = std::min(kBufferAlignment, kRowAlignment * x.element_size());
  bool fits = x.stride(-1) == 1 && reinterpret_cast<int64_t>(x.const_data_ptr()) % alignment == 0;
  for (int64_t axis = 0; axis + 1 < x.dim(); ++axis)
    fits = fits && x.stride(axis) % kRowAlignment == 0;
  if (fits) return x;
  counters().copied_bytes += static_cast<int64_t>(x.nbytes());
  at::DimVector padded(x.sizes());
  padded.back() += -x.size(-1) & (kRowAlignment - 1);
  return x.new_empty(padded).narrow(-1, 0, x.size(-1)).copy_(x);
}

Family products(Hardware hardware);
Family convolutions(Hardware hardware);
Family indexing();
Family aten_calls(Hardware hardware);
Family recurrences(Hardware hardware);
Family attention(Hardware hardware);

}  // namespace torch_ort::runtime::library
