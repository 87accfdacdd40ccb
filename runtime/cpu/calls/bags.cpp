#include "runtime/cpu/calls/bags.h"

#include "runtime/cpu/calls/panels.h"
#include "runtime/cpu/kernels/dispatch.h"

namespace torch_ort::runtime::cpu {
namespace {

// A vector's elements, next to each other. They are copied to `spare` if they are apart.
template <class T>
const T* contiguous(const Array& x, std::vector<T>& spare) {
  const T* data = static_cast<const T*>(x.data.address);
  if (x.strides[0] == 1) return data;
  for (int64_t i = 0; i < x.sizes[0]; ++i) spare.push_back(data[i * x.strides[0]]);
  return spare.data();
}

// For a table whose rows are not contiguous. Each row is first copied to `row`.
void sum_strided_bag(const Bag& bag, int64_t column_step, float* row) {
  std::fill_n(bag.sum, bag.width, 0.0F);
  for (size_t i = 0; i < bag.rows.size(); ++i) {
    copy_matrix({bag.table + bag.rows[i] * bag.row_step, 0, column_step}, {row, 0}, 1, bag.width);
    if (bag.factors != nullptr) kernels().matrices.scale(row, bag.factors[i], bag.width);
    kernels().matrices.add(bag.sum, row, bag.width);
  }
}

}  // namespace

plan::LibraryOp sums_of_bags() {
  const auto accept = [](const graph::Graph& /*graph*/, const graph::Node& node, bool /*extras*/) {
    return node.type.dtype == graph::DType::Float32 ? std::optional(graph::Attributes{})
                                                    : std::nullopt;
  };
  return {.op = graph::Op::BagSums, .accept = accept};
}

void sum_bags(const graph::Node& node, Arrays arrays) {
  const Array& weight = arrays[0];
  const Array& sums = arrays.back();
  std::vector<int64_t> spare_rows;
  std::vector<int64_t> spare_starts;
  std::vector<float> spare_factors;
  const int64_t* rows = contiguous(arrays[1], spare_rows);
  const int64_t* starts = contiguous(arrays[2], spare_starts);
  const float* factors = node.inputs.size() > 3 ? contiguous(arrays[3], spare_factors) : nullptr;
  const int64_t count = arrays[1].sizes[0];
  const int64_t bags = sums.sizes[0];
  const int64_t width = weight.sizes[1];
  share_out(bags, threads_for(count * (10 + width / 4)), [&](int64_t index, int64_t end) {
    auto* own = static_cast<float*>(thread_memory(2 * width * 4));
    for (; index < end; ++index) {
      const int64_t first = starts[index];
      const int64_t last = std::max(first, index + 1 < bags ? starts[index + 1] : count);
      float* to = sums.data.floats() + index * sums.strides[0];
      const Bag bag{weight.data,
                    weight.strides[0],
                    width,
                    {rows + first, rows + last},
                    count - first,
                    factors != nullptr ? factors + first : nullptr,
                    sums.strides[1] == 1 ? to : own};
      weight.strides[1] == 1 ? kernels().matrices.sum_bag(bag)
                             : sum_strided_bag(bag, weight.strides[1], own + width);
      for (int64_t i = 0; bag.sum == own && i < width; ++i) to[i * sums.strides[1]] = own[i];
    }
  });
}

}  // namespace torch_ort::runtime::cpu
