#include "runtime/cpu/calls/bags.h"

#include "runtime/cpu/calls/panels.h"
#include "runtime/cpu/kernels/dispatch.h"

namespace torch_ort::runtime::cpu {

plan::LibraryOp sums_of_bags() {
  const auto accept = [](const graph::Graph& /*graph*/, const graph::Node& node, bool /*extras*/) {
    return node.type.dtype == graph::DType::Float32 ? std::optional(graph::Attributes{})
                                                    : std::nullopt;
  };
  return {.op = graph::Op::BagSums, .accept = accept};
}

void sum_bags(const graph::Node& /*node*/, Arrays arrays) {
  const Array& weight = arrays[0];
  const Array& rows = arrays[1];
  const Array& starts = arrays[2];
  const Array& sums = arrays[3];
  const auto at = [](const Array& x, int64_t i) {
    return static_cast<const int64_t*>(x.data.address)[i * x.strides[0]];
  };
  const auto row_at = [&](int64_t i) { return weight.data + at(rows, i) * weight.strides[0]; };
  const int64_t bags = starts.sizes[0];
  const int64_t width = weight.sizes[1];
  constexpr int64_t kAhead = 12;
  const int64_t lines = std::min<int64_t>(divide_up(width * 4, kCacheLine), 8);
  const bool is_plain = weight.data.are_floats() && weight.strides[1] == 1;
  share_out(bags, threads_for(rows.sizes[0] * (20 + width / 2)), [&](int64_t bag, int64_t end) {
    auto* total = static_cast<float*>(thread_memory(2 * width * 4));
    for (; bag < end; ++bag) {
      std::fill_n(total, width, 0.0F);
      const int64_t last = bag + 1 < bags ? at(starts, bag + 1) : rows.sizes[0];
      for (int64_t i = at(starts, bag); i < last; ++i) {
        const Elements row = row_at(i);
        const auto* upcoming =
            static_cast<std::byte*>(row_at(std::min(i + kAhead, rows.sizes[0] - 1)).address);
        for (int64_t line = 0; line < lines; ++line)
          __builtin_prefetch(upcoming + line * kCacheLine);
        if (!is_plain) copy_matrix({row, 0, weight.strides[1]}, {total + width, 0}, 1, width);
        kernels().matrices.add(total, is_plain ? row.floats() : total + width, width);
      }
      float* to = sums.data.floats() + bag * sums.strides[0];
      for (int64_t i = 0; i < width; ++i) to[i * sums.strides[1]] = total[i];
    }
  });
}

}  // namespace torch_ort::runtime::cpu
