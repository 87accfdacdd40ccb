#pragma once

// Shape helpers and conditions for the op table.
//
// A shape helper describes the results of an op that has no meta class in ATen. It does not raise
// errors of its own. Given arguments that it cannot vouch for, it returns no results, and PyTorch's
// kernel runs and raises the error in its own words.

#include <ATen/core/Tensor.h>

#include <initializer_list>
#include <optional>

namespace torch_ort::aten_ops {

struct Result {
  at::DimVector sizes;
  at::DimVector strides;  // empty for contiguous
  at::ScalarType dtype;
  bool wanted = true;         // if not, the op returns an undefined tensor in its place
  at::Tensor existing;        // an argument that the op writes, although its schema does not say so
  bool casts_freely = false;  // into a given tensor of any dtype
};

using Results = c10::SmallVector<Result, 3>;
using OptionalTensor = std::optional<at::Tensor>;

// Whether the tensors are all of one floating dtype.
template <class... Tensors>
bool floating(const at::Tensor& first, const Tensors&... others) {
  return first.is_floating_point() && ((others.scalar_type() == first.scalar_type()) && ...);
}

inline bool is_given(const OptionalTensor& tensor) { return tensor && tensor->defined(); }
inline bool same_dtype(const at::Tensor& a, const at::Tensor& b) { return a.dtype() == b.dtype(); }
inline bool floating_or_none(std::optional<at::ScalarType> dtype) {
  return !dtype || c10::isFloatingType(*dtype);
}
// The dtype of a result that is never an integer.
inline at::ScalarType float_dtype(const at::Tensor& x) {
  return x.is_floating_point() ? x.scalar_type() : c10::get_default_dtype_as_scalartype();
}
// For the ops that have no float64 kernel in ONNX Runtime, or whose rule is an approximation.
inline bool not_double(const at::Tensor& x) { return float_dtype(x) != at::kDouble; }
inline bool not_half(const at::Tensor& x) { return !c10::isReducedFloatingType(x.scalar_type()); }
inline bool not_bool(const at::Tensor& x) { return x.scalar_type() != at::kBool; }
inline bool is_index(const at::Tensor& x) {
  return x.scalar_type() == at::kLong || x.scalar_type() == at::kInt;
}

// Whether `value` converts to the tensor's dtype without overflow.
bool fits(const at::Scalar& value, const at::Tensor& x);
bool fits(const std::optional<at::Scalar>& value, const at::Tensor& x);
// Whether the dtype holds each of at most 2³² integers from `low` up to, but not including, `high`.
bool has_integers(at::ScalarType dtype, int64_t low, int64_t high);
bool broadcasts_to(const at::Tensor& x, at::IntArrayRef sizes);

// The shape that is left when `dims` are reduced. No dims means all of them.
at::DimVector reduction_sizes(at::IntArrayRef sizes, at::IntArrayRef dims, bool keepdim);

Result in_format(at::DimVector sizes, at::MemoryFormat format, at::ScalarType dtype);
// These sizes in the memory format and the dtype of `x`.
Result in_format_of(const at::Tensor& x, at::DimVector sizes);
inline Result same_as(const at::Tensor& x) { return in_format_of(x, at::DimVector(x.sizes())); }
inline bool matches(const at::Tensor& x, const Result& result) {
  return x.sizes() == result.sizes && x.scalar_type() == result.dtype;
}
Results sized(at::IntArrayRef sizes, at::ScalarType dtype);
Results like(const at::Tensor& x, at::ScalarType dtype);
inline Results like(const at::Tensor& x) { return like(x, x.scalar_type()); }
Results contiguous_like(const at::Tensor& x);
inline Results contiguous_like(const Results& one) { return sized(one[0].sizes, one[0].dtype); }
inline Results each_contiguous(std::initializer_list<at::Tensor> tensors) {
  Results results;
  for (const at::Tensor& x : tensors) results.append(contiguous_like(x));
  return results;
}
// The broadcast sizes and the strides that a TensorIterator would choose.
Results elementwise(std::initializer_list<at::Tensor> operands, at::ScalarType dtype);
Results promoted(const at::Tensor& a, const at::Tensor& b);
Results promoted(const at::Tensor& a, const at::Scalar& b);
// The result of ldexp().
Results scaled_by_power(const at::Tensor& x, const at::Tensor& exponent);
Results logical(std::initializer_list<at::Tensor> operands);
// The contiguous result of changing `x` where a bool mask says, after both are broadcast.
Results under_mask(const at::Tensor& x, const at::Tensor& mask);
Results reduced(const at::Tensor& x, at::OptionalIntArrayRef dims, bool keepdim,
                std::optional<at::ScalarType> dtype = {});
// One result, and then its indices in the same layout.
Results with_indices(Results values);
// The running results along an axis.
Results scanned(const at::Tensor& x, int64_t dim);

// One result for each of `all`, of which the op returns those that `mask` asks for.
Results masked(const Results& all, const c10::List<bool>& mask);

// `count` equal results, for a variance or a deviation that has some degrees of freedom.
Results spread_results(const at::Tensor& x, at::OptionalIntArrayRef dims,
                       const std::optional<at::Scalar>& correction, bool keepdim, size_t count);
Results flipped(const at::Tensor& x, at::IntArrayRef dims);
Results rolled(const at::Tensor& x, at::IntArrayRef dims);
Results where_result(const at::Tensor& condition, const at::Tensor& a, const at::Tensor& b);
Results arange_result(const at::Scalar& start, const at::Scalar& end, const at::Scalar& step,
                      const at::Tensor& out);
// An out tensor of a factory, unless it has elements in another shape.
Results filling(const at::Tensor& out, at::IntArrayRef sizes);
// The result of adding `bias` to a product of these sizes.
Results plus_bias(const at::Tensor& bias, at::IntArrayRef sizes);
Results distances(const at::Tensor& a, const at::Tensor& b);
Results distances(const at::Tensor& rows);

}  // namespace torch_ort::aten_ops
