#pragma once

// The shape helpers of ops that take or find indices. They follow the rules in shapes.h.

#include "aten_ops/shapes.h"

namespace torch_ort::aten_ops {

// For an op whose repeated indices race. In deterministic mode, PyTorch's kernel raises its alert.
bool any_writer_may_win();

using Indices = c10::List<OptionalTensor>;

// Whether an index can be out of range without the graph having to read an empty tensor.
inline bool can_index(const at::Tensor& x, const at::Tensor& index) {
  return x.numel() > 0 || index.numel() == 0;
}

// Whether these are integer indices, at least one, into axes that are not empty.
bool integer_indices(const at::Tensor& x, const Indices& indices);
// Whether `values` can be put at these integer indices, or is one value for a single mask.
bool can_put(const at::Tensor& x, const Indices& indices, const at::Tensor& values);

Results index_select_result(const at::Tensor& x, int64_t dim, const at::Tensor& index);
Results index_fill_result(const at::Tensor& x, int64_t dim, const at::Tensor& index);
Results embedding_result(const at::Tensor& weight, const at::Tensor& indices);
// The windows along `dim` have `size` elements. Their other axes are broadcast, as istft has them.
Results summed_windows(const at::Tensor& windows, at::IntArrayRef sizes, int64_t dim, int64_t size);
Results embedding_gradient(const at::Tensor& grad, const at::Tensor& indices, int64_t rows);
Results bag_results(const at::Tensor& weight, const at::Tensor& indices, const at::Tensor& offsets,
                    int64_t mode, const OptionalTensor& scales, bool include_last_offset);
Results bag_gradient(const at::Tensor& grad, const at::Tensor& indices, const at::Tensor& offsets,
                     const at::Tensor& sizes, const at::Tensor& peaks, int64_t rows, int64_t mode,
                     const OptionalTensor& scales);
Results bag_scales_gradient(const at::Tensor& grad, const at::Tensor& weight,
                            const at::Tensor& indices, const at::Tensor& offsets);

Results multinomial_result(const at::Tensor& weights, int64_t count, bool replacement);
// A value and an index from each slice along `dim`, which has at least `count` elements.
Results selected(const at::Tensor& x, int64_t dim, bool keepdim, int64_t count);
// The positions of `values` in a sorted sequence. A number stands for values without axes.
Results searched(const at::Tensor& sequence, at::IntArrayRef values, bool out_int32,
                 const OptionalTensor& sorter = {});

}  // namespace torch_ort::aten_ops
