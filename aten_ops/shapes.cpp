#include "aten_ops/shapes.h"

#include <ATen/Dispatch.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/TensorIterator.h>
#include <ATen/WrapDimUtilsMulti.h>
#include <ATen/core/List.h>
#include <ATen/native/RangeUtils.h>
#include <ATen/native/TypeProperties.h>
#include <ATen/ops/result_type_native.h>

#include <algorithm>

namespace torch_ort::aten_ops {
namespace {

// ONNX Runtime holds the difference of every pair of elements in memory.
constexpr int64_t kMostDifferences = int64_t{1} << 26;

at::ScalarType common_dtype(const at::Tensor& a, const at::Tensor& b) {
  return at::native::result_type(at::TensorList{a, b});
}

bool fits_in(const at::Scalar& value, at::ScalarType dtype) {
  if (dtype == at::kBool) return true;
  return AT_DISPATCH_ALL_TYPES_AND2(at::kHalf, at::kBFloat16, dtype, "fits", [&] {
    return value.isFloatingPoint() ? !c10::overflows<scalar_t>(value.toDouble())
                                   : !c10::overflows<scalar_t>(value.toLong());
  });
}

}  // namespace

bool fits(const at::Scalar& value, const at::Tensor& x) { return fits_in(value, x.scalar_type()); }

bool fits(const std::optional<at::Scalar>& value, const at::Tensor& x) {
  return !value || fits(*value, x);
}

bool has_integers(at::ScalarType dtype, int64_t low, int64_t high) {
  if (low >= high || static_cast<double>(high) - static_cast<double>(low) > 0x1p32) return false;
  if (c10::isFloatingType(dtype)) {
    const int64_t limit = c10::isReducedFloatingType(dtype) ? 1 << 8 : 1 << 24;
    return low >= -limit && high <= limit;
  }
  return c10::isIntegralType(dtype, /*includeBool=*/false) &&
         !c10::isBarebonesUnsignedType(dtype) && fits_in(low, dtype) && fits_in(high - 1, dtype) &&
         (low >= 0 || dtype != at::kByte);
}

bool broadcasts_to(const at::Tensor& x, at::IntArrayRef sizes) {
  return at::is_expandable_to(x.sizes(), sizes);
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

Result in_format_of(const at::Tensor& x, at::DimVector sizes) {
  const auto format = x.is_contiguous() ? at::MemoryFormat::Contiguous : x.suggest_memory_format();
  return in_format(std::move(sizes), format, x.scalar_type());
}

Results sized(at::IntArrayRef sizes, at::ScalarType dtype) {
  if (std::any_of(sizes.begin(), sizes.end(), [](int64_t size) { return size < 0; })) return {};
  return {{at::DimVector(sizes), {}, dtype}};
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
  if (std::all_of(operands.begin(), operands.end(),
                  [](const at::Tensor& x) { return x.is_contiguous(); }))
    return sized(sizes, dtype);
  at::TensorIteratorConfig config;
  config.check_all_same_dtype(false)
      .declare_static_dtype_and_device(dtype, at::kMeta)
      .add_owned_output({});
  for (const at::Tensor& x : operands) {
    config.add_owned_const_input(
        at::detail::empty_strided_meta(x.sizes(), x.strides(), x.scalar_type()));
  }
  return {{sizes, at::DimVector(config.build().output().strides()), dtype}};
}

Results promoted(const at::Tensor& a, const at::Tensor& b) {
  return elementwise({a, b}, common_dtype(a, b));
}

Results promoted(const at::Tensor& a, const at::Scalar& b) {
  return elementwise({a}, at::native::result_type(a, b));
}

Results scaled_by_power(const at::Tensor& x, const at::Tensor& exponent) {
  if (floating(exponent)) return promoted(x, exponent);
  return elementwise({x, exponent}, float_dtype(x));
}

Results logical(std::initializer_list<at::Tensor> operands) {
  Results results = elementwise(operands, at::kBool);
  results[0].casts_freely = true;
  return results;
}

Results under_mask(const at::Tensor& x, const at::Tensor& mask) {
  if (not_bool(mask) || !at::are_expandable(x.sizes(), mask.sizes())) return {};
  return sized(at::infer_size_dimvector(x.sizes(), mask.sizes()), x.scalar_type());
}

Results reduced(const at::Tensor& x, at::OptionalIntArrayRef dims, bool keepdim,
                std::optional<at::ScalarType> dtype) {
  return sized(reduction_sizes(x.sizes(), dims.value_or(at::IntArrayRef()), keepdim),
               dtype.value_or(x.scalar_type()));
}

Results with_indices(Results values) {
  if (!values.empty()) values.push_back({values[0].sizes, values[0].strides, at::kLong});
  return values;
}

Results scanned(const at::Tensor& x, int64_t dim) {
  at::maybe_wrap_dim(dim, x.dim());  // raises for an axis that is out of range
  return contiguous_like(x);
}

Results masked(const Results& all, const c10::List<bool>& mask) {
  Results results = all;
  for (size_t i = 0; i < results.size(); ++i) {
    if (!mask.get(i)) results[i] = {{0}, {}, at::kFloat, /*wanted=*/false};
  }
  return results;
}

Results spread_results(const at::Tensor& x, at::OptionalIntArrayRef dims,
                       const std::optional<at::Scalar>& correction, bool keepdim, size_t count) {
  if (!floating(x)) return {};
  const Result result = reduced(x, dims, keepdim)[0];
  const int64_t samples = x.numel() / std::max<int64_t>(c10::multiply_integers(result.sizes), 1);
  if (static_cast<double>(samples) <= correction.value_or(1).toDouble()) {
    TORCH_WARN("degrees of freedom is <= 0: the correction is not below the number of samples");
  }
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
  return filling(out, count);
}

Results filling(const at::Tensor& out, at::IntArrayRef sizes) {
  if (out.numel() != 0 && out.sizes() != sizes) return {};
  return sized(sizes, out.scalar_type());
}

Results plus_bias(const at::Tensor& bias, at::IntArrayRef sizes) {
  return broadcasts_to(bias, sizes) ? sized(sizes, bias.scalar_type()) : Results{};
}

Results distances(const at::Tensor& a, const at::Tensor& b) {
  if (!floating(a, b) || a.dim() < 2 || b.dim() < 2 || a.size(-1) != b.size(-1)) return {};
  at::DimVector sizes =
      at::infer_size_dimvector(a.sizes().slice(0, a.dim() - 2), b.sizes().slice(0, b.dim() - 2));
  sizes.append({a.size(-2), b.size(-2)});
  if (c10::multiply_integers(sizes) * a.size(-1) > kMostDifferences) return {};
  return sized(sizes, a.scalar_type());
}

Results distances(const at::Tensor& rows) {
  if (!floating(rows) || rows.dim() != 2) return {};
  const int64_t pairs = rows.size(0) * (rows.size(0) - 1) / 2;
  return pairs * rows.size(1) > kMostDifferences ? Results{} : sized(pairs, rows.scalar_type());
}

}  // namespace torch_ort::aten_ops
