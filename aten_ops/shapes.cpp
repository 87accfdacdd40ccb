#include "aten_ops/shapes.h"

#include <ATen/Dispatch.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/WrapDimUtilsMulti.h>
#include <ATen/core/List.h>
#include <ATen/native/RangeUtils.h>
#include <ATen/native/TypeProperties.h>
#include <ATen/ops/index_meta_dispatch.h>

#include <algorithm>

namespace torch_ort::aten_ops {
namespace {

at::ScalarType common_dtype(const at::Tensor& a, const at::Tensor& b) {
  return at::native::result_type(at::TensorList{a, b});
}

}  // namespace

bool fits(const at::Scalar& value, const at::Tensor& x) {
  if (x.scalar_type() == at::kBool) return true;
  return AT_DISPATCH_ALL_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "fits", [&] {
    return value.isFloatingPoint() ? !c10::overflows<scalar_t>(value.toDouble())
                                   : !c10::overflows<scalar_t>(value.toLong());
  });
}

bool fits(const std::optional<at::Scalar>& value, const at::Tensor& x) {
  return !value || fits(*value, x);
}

bool broadcasts_to(const at::Tensor& x, at::IntArrayRef sizes) {
  return at::is_expandable_to(x.sizes(), sizes);
}

bool integer_indices(const at::Tensor& x, const c10::List<OptionalTensor>& indices) {
  if (static_cast<int64_t>(indices.size()) > x.dim()) return false;
  bool any = false;
  for (size_t axis = 0; axis < indices.size(); ++axis) {
    const OptionalTensor index = indices.get(axis);
    if (!index || !index->defined()) continue;
    if (!is_index(*index) || x.sizes()[axis] == 0) return false;
    any = true;
  }
  return any;
}

at::DimVector reduction_sizes(at::IntArrayRef sizes, at::IntArrayRef dims, bool keepdim) {
  auto is_reduced = at::dim_list_to_bitset(dims, sizes.size());
  if (dims.empty()) is_reduced.set();
  at::DimVector result;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (!is_reduced[axis]) result.push_back(sizes[axis]);
    if (is_reduced[axis] && keepdim) result.push_back(1);
  }
  return result;
}

Result in_format(at::DimVector sizes, at::MemoryFormat format, at::ScalarType dtype) {
  at::DimVector strides;
  if (format == at::MemoryFormat::ChannelsLast) {
    strides = at::IntArrayRef(c10::get_channels_last_strides_2d(sizes));
  } else if (format == at::MemoryFormat::ChannelsLast3d) {
    strides = at::IntArrayRef(c10::get_channels_last_strides_3d(sizes));
  }
  return {std::move(sizes), strides, dtype};
}

Results like(const at::Tensor& x, at::ScalarType dtype) {
  at::DimVector strides(x.strides());
  if (!x.is_non_overlapping_and_dense()) {
    strides = at::IntArrayRef(at::infer_dense_strides(x.sizes(), x.strides()));
  }
  return {{at::DimVector(x.sizes()), strides, dtype}};
}

Results contiguous_like(const at::Tensor& x) {
  return {{at::DimVector(x.sizes()), {}, x.scalar_type()}};
}

Results elementwise(std::initializer_list<at::Tensor> operands, at::ScalarType dtype) {
  at::DimVector sizes;
  for (const at::Tensor& x : operands) sizes = at::infer_size_dimvector(sizes, x.sizes());
  for (const at::Tensor& x : operands) {
    const bool is_broadcast = std::count(x.strides().begin(), x.strides().end(), 0) > 0;
    if (x.sizes() == sizes && !is_broadcast) return like(x, dtype);
  }
  return {{sizes, {}, dtype}};
}

Results promoted(const at::Tensor& a, const at::Tensor& b) {
  return elementwise({a, b}, common_dtype(a, b));
}

Results reduced(const at::Tensor& x, at::IntArrayRef dims, bool keepdim) {
  return {{reduction_sizes(x.sizes(), dims, keepdim), {}, x.scalar_type()}};
}

Results masked(const Results& all, const c10::List<bool>& mask) {
  Results results = all;
  for (size_t i = 0; i < results.size(); ++i) {
    if (!mask.get(i)) results[i] = {{0}, {}, at::kFloat, /*wanted=*/false};
  }
  return results;
}

bool can_accumulate(const at::Tensor& x, const c10::List<OptionalTensor>& indices,
                    const at::Tensor& values) {
  if (!integer_indices(x, indices) || !floating(x, values)) return false;
  // ATen's meta kernel knows the shape that the indices select.
  const auto on_meta = [](const at::Tensor& tensor) {
    return at::Tensor(at::detail::empty_meta(tensor.sizes(), tensor.scalar_type()));
  };
  c10::List<OptionalTensor> meta_indices;
  for (const OptionalTensor index : indices) {
    meta_indices.push_back(index && index->defined() ? OptionalTensor(on_meta(*index))
                                                     : std::nullopt);
  }
  return broadcasts_to(values, at::meta::index(on_meta(x), meta_indices).sizes());
}

Results spread_results(const at::Tensor& x, at::OptionalIntArrayRef dims,
                       const std::optional<at::Scalar>& correction, bool keepdim, size_t count) {
  if (!floating(x) || x.numel() == 0) return {};
  const Result result = reduced(x, dims.value_or(at::IntArrayRef()), keepdim)[0];
  const int64_t samples = x.numel() / c10::multiply_integers(result.sizes);
  if (static_cast<double>(samples) <= correction.value_or(1).toDouble()) return {};
  return Results(count, result);
}

Results flipped(const at::Tensor& x, at::IntArrayRef dims) {
  at::dim_list_to_bitset(dims, x.dim());  // raises for an axis that is repeated or out of range
  return like(x);
}

Results rolled(const at::Tensor& x, at::IntArrayRef dims) {
  if (std::any_of(dims.begin(), dims.end(),
                  [&](int64_t dim) { return dim < -x.dim() || dim >= x.dim(); }))
    return {};
  const auto format = dims.empty() ? at::MemoryFormat::Contiguous : x.suggest_memory_format();
  return {in_format(at::DimVector(x.sizes()), format, x.scalar_type())};
}

Results where_result(const at::Tensor& condition, const at::Tensor& a, const at::Tensor& b) {
  if (condition.scalar_type() != at::kBool) return {};
  return elementwise({condition, a, b}, common_dtype(a, b));
}

Results arange_result(const at::Scalar& start, const at::Scalar& end, const at::Scalar& step,
                      const at::Tensor& out) {
  if (out.scalar_type() == at::kBool) return {};
  const int64_t count = out.scalar_type() == at::kLong
                            ? at::native::compute_arange_size<int64_t>(start, end, step)
                            : at::native::compute_arange_size<double>(start, end, step);
  // An out tensor with the right number of elements keeps its shape, whatever that is.
  if (out.numel() != 0 && out.sizes() != at::IntArrayRef(count)) return {};
  return {{{count}, {}, out.scalar_type()}};
}

Results index_select_result(const at::Tensor& x, int64_t dim, const at::Tensor& index) {
  if (x.dim() == 0 || index.dim() > 1 || !is_index(index) || x.size(dim) == 0) return {};
  at::DimVector sizes(x.sizes());
  sizes[at::maybe_wrap_dim(dim, x.dim())] = index.numel();
  return {{sizes, {}, x.scalar_type()}};
}

Results embedding_result(const at::Tensor& weight, const at::Tensor& indices) {
  if (weight.dim() != 2 || weight.size(0) == 0 || !is_index(indices)) return {};
  at::DimVector sizes(indices.sizes());
  sizes.push_back(weight.size(1));
  return {{sizes, {}, weight.scalar_type()}};
}

}  // namespace torch_ort::aten_ops
