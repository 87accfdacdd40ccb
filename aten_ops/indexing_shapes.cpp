#include "aten_ops/indexing_shapes.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/List.h>
#include <ATen/ops/index_meta_dispatch.h>

namespace torch_ort::aten_ops {
namespace {

// Whether the only index is a mask, the last of the list, with the sizes of the axes that it
// covers.
bool is_single_mask(const at::Tensor& x, const Indices& indices) {
  const auto axis = static_cast<int64_t>(indices.size()) - 1;
  for (int64_t earlier = 0; earlier < axis; ++earlier) {
    if (is_given(indices.get(earlier))) return false;
  }
  const at::Tensor mask = axis < 0 ? at::Tensor() : indices.get(axis).value_or(at::Tensor());
  return mask.defined() && !not_bool(mask) && axis + mask.dim() <= x.dim() &&
         mask.sizes() == x.sizes().slice(axis, mask.dim());
}

}  // namespace

bool integer_indices(const at::Tensor& x, const Indices& indices) {
  if (static_cast<int64_t>(indices.size()) > x.dim()) return false;
  bool any = false;
  for (size_t axis = 0; axis < indices.size(); ++axis) {
    const OptionalTensor index = indices.get(axis);
    if (!is_given(index)) continue;
    if (!is_index(*index) || x.sizes()[axis] == 0) return false;
    any = true;
  }
  return any;
}

bool can_put(const at::Tensor& x, const Indices& indices, const at::Tensor& values) {
  if (!same_dtype(x, values)) return false;
  if (values.dim() == 0 && is_single_mask(x, indices)) return true;
  if (!integer_indices(x, indices)) return false;
  // ATen's meta kernel knows the shape that the indices select.
  const auto on_meta = [](const at::Tensor& tensor) {
    return at::Tensor(at::detail::empty_meta(tensor.sizes(), tensor.scalar_type()));
  };
  Indices meta_indices;
  for (const OptionalTensor index : indices) {
    meta_indices.push_back(is_given(index) ? OptionalTensor(on_meta(*index)) : std::nullopt);
  }
  return broadcasts_to(values, at::meta::index(on_meta(x), meta_indices).sizes());
}

Results index_select_result(const at::Tensor& x, int64_t dim, const at::Tensor& index) {
  const int64_t axis = at::maybe_wrap_dim(dim, x.dim());
  if (index.dim() > 1 || !is_index(index)) return {};
  if (x.dim() == 0) return index.numel() == 1 ? like(x) : Results{};
  if (x.size(axis) == 0 && index.numel() > 0) return {};
  at::DimVector sizes(x.sizes());
  sizes[axis] = index.numel();
  return sized(sizes, x.scalar_type());
}

Results index_fill_result(const at::Tensor& x, int64_t dim, const at::Tensor& index) {
  at::maybe_wrap_dim(dim, x.dim());  // raises for an axis that is out of range
  const bool valid = index.dim() <= 1 && index.scalar_type() == at::kLong && can_index(x, index);
  return valid ? like(x) : Results{};
}

Results embedding_result(const at::Tensor& weight, const at::Tensor& indices) {
  if (weight.dim() != 2 || weight.size(0) == 0 || !is_index(indices)) return {};
  at::DimVector sizes(indices.sizes());
  sizes.push_back(weight.size(1));
  return sized(sizes, weight.scalar_type());
}

Results summed_windows(const at::Tensor& windows, at::IntArrayRef sizes, int64_t dim,
                       int64_t size) {
  const int64_t rank = std::ssize(sizes);
  if (windows.dim() != rank + 1 || dim < -rank || dim >= rank || windows.size(-1) != size)
    return {};
  for (int64_t axis = 0; axis < rank; ++axis) {
    const bool fits = windows.size(axis) == sizes[axis] || windows.size(axis) == 1;
    if (!fits && axis != (dim + rank) % rank) return {};
  }
  return sized(sizes, windows.scalar_type());
}

Results embedding_gradient(const at::Tensor& grad, const at::Tensor& indices, int64_t rows) {
  if (!floating(grad) || !is_index(indices) || rows < 1 || grad.dim() != indices.dim() + 1)
    return {};
  if (grad.sizes().slice(0, indices.dim()) != indices.sizes()) return {};
  return {{{rows, grad.size(-1)}, {}, grad.scalar_type()}};
}

Results bag_results(const at::Tensor& weight, const at::Tensor& indices, const at::Tensor& offsets,
                    int64_t mode, const OptionalTensor& scales, bool include_last_offset) {
  if (!floating(weight) || embedding_result(weight, indices).empty() || mode < 0 || mode > 2)
    return {};
  if (indices.dim() != 1 || offsets.dim() != 1 || !same_dtype(indices, offsets)) return {};
  if (is_given(scales) &&
      (mode != 0 || !floating(weight, *scales) || scales->sizes() != indices.sizes()))
    return {};
  const int64_t bags = offsets.size(0) - (include_last_offset ? 1 : 0);
  if (bags < 1) return {};
  const Result output{{bags, weight.size(1)}, {}, weight.scalar_type()};
  const Result sizes{{bags}, {}, indices.scalar_type()};
  return {output, contiguous_like(indices)[0], sizes,
          mode == 2 ? Result{output.sizes, {}, sizes.dtype} : sizes};
}

Results bag_gradient(const at::Tensor& grad, const at::Tensor& indices, const at::Tensor& offsets,
                     const at::Tensor& sizes, const at::Tensor& peaks, int64_t rows, int64_t mode,
                     const OptionalTensor& scales) {
  if (rows < 1 || bag_results(grad, indices, offsets, mode, scales, false).empty()) return {};
  if (mode != 0 && (!is_index(sizes) || sizes.dim() != 1 || sizes.size(0) < grad.size(0)))
    return {};
  if (mode == 2 && (!is_index(peaks) || peaks.sizes() != grad.sizes())) return {};
  return {{{rows, grad.size(1)}, {}, grad.scalar_type()}};
}

Results bag_scales_gradient(const at::Tensor& grad, const at::Tensor& weight,
                            const at::Tensor& indices, const at::Tensor& offsets) {
  const auto has_bags = [&](const at::Tensor& x) {
    return !bag_results(x, indices, offsets, 0, {}, false).empty();
  };
  if (!has_bags(grad) || !has_bags(weight) || !same_dtype(grad, weight)) return {};
  return grad.size(1) == weight.size(1) ? sized(indices.sizes(), grad.scalar_type()) : Results();
}

Results multinomial_result(const at::Tensor& weights, int64_t count, bool replacement) {
  if (!floating(weights) || weights.dim() < 1 || weights.dim() > 2 || count < 1) return {};
  if (weights.size(-1) < (replacement ? 1 : count) || weights.size(-1) > 1 << 24) return {};
  at::DimVector sizes(weights.sizes());
  sizes.back() = count;
  return sized(sizes, at::kLong);
}

Results selected(const at::Tensor& x, int64_t dim, bool keepdim, int64_t count) {
  const int64_t axis = at::maybe_wrap_dim(dim, x.dim());
  if (count < 1 || count > (x.dim() == 0 ? 1 : x.size(axis))) return {};
  return with_indices(reduced(x, axis, keepdim));
}

Results searched(const at::Tensor& sequence, at::IntArrayRef values, bool out_int32,
                 const OptionalTensor& sorter) {
  const int64_t leading = sequence.dim() - 1;
  if (leading < 0 || !not_bool(sequence)) return {};
  if (leading > 0 && (std::ssize(values) != sequence.dim() ||
                      values.slice(0, leading) != sequence.sizes().slice(0, leading)))
    return {};
  if (is_given(sorter) &&
      (sorter->sizes() != sequence.sizes() || sorter->scalar_type() != at::kLong))
    return {};
  return sized(values, out_int32 ? at::kInt : at::kLong);
}

bool any_writer_may_win() { return !at::globalContext().deterministicAlgorithms(); }

}  // namespace torch_ort::aten_ops
