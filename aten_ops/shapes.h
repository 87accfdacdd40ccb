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
  bool wanted = true;   // if not, the op returns an undefined tensor in its place
  at::Tensor existing;  // an argument that the op writes, although its schema does not say so
};

using Results = c10::SmallVector<Result, 3>;
using OptionalTensor = std::optional<at::Tensor>;

// Whether the tensors are all of one floating dtype.
template <class... Tensors>
bool floating(const at::Tensor& first, const Tensors&... others) {
  return first.is_floating_point() && ((others.scalar_type() == first.scalar_type()) && ...);
}

// ONNX Runtime has no float64 kernel for some ops, and float32 would lose digits in silence.
inline bool not_double(const at::Tensor& x) { return x.scalar_type() != at::kDouble; }
inline bool not_bool(const at::Tensor& x) { return x.scalar_type() != at::kBool; }
inline bool is_index(const at::Tensor& x) {
  return x.scalar_type() == at::kLong || x.scalar_type() == at::kInt;
}

// Whether `value` converts to the tensor's dtype without overflow.
bool fits(const at::Scalar& value, const at::Tensor& x);
bool fits(const std::optional<at::Scalar>& value, const at::Tensor& x);
bool broadcasts_to(const at::Tensor& x, at::IntArrayRef sizes);
// Whether these are integer indices, at least one, into axes that are not empty.
bool integer_indices(const at::Tensor& x, const c10::List<OptionalTensor>& indices);

// The shape that is left when `dims` are reduced. No dims means all of them.
at::DimVector reduction_sizes(at::IntArrayRef sizes, at::IntArrayRef dims, bool keepdim);

Result in_format(at::DimVector sizes, at::MemoryFormat format, at::ScalarType dtype);
Results like(const at::Tensor& x, at::ScalarType dtype);
inline Results like(const at::Tensor& x) { return like(x, x.scalar_type()); }
Results contiguous_like(const at::Tensor& x);
// The broadcast sizes and the strides that a TensorIterator would choose.
Results elementwise(std::initializer_list<at::Tensor> operands, at::ScalarType dtype);
Results promoted(const at::Tensor& a, const at::Tensor& b);
Results reduced(const at::Tensor& x, at::IntArrayRef dims, bool keepdim);

// One result for each of `all`, of which the op returns those that `mask` asks for.
Results masked(const Results& all, const c10::List<bool>& mask);
// Whether `values` can be added at these indices.
bool can_accumulate(const at::Tensor& x, const c10::List<OptionalTensor>& indices,
                    const at::Tensor& values);

// `count` equal results, for a variance or a deviation that has some degrees of freedom.
Results spread_results(const at::Tensor& x, at::OptionalIntArrayRef dims,
                       const std::optional<at::Scalar>& correction, bool keepdim, size_t count);
Results flipped(const at::Tensor& x, at::IntArrayRef dims);
Results rolled(const at::Tensor& x, at::IntArrayRef dims);
Results where_result(const at::Tensor& condition, const at::Tensor& a, const at::Tensor& b);
Results arange_result(const at::Scalar& start, const at::Scalar& end, const at::Scalar& step,
                      const at::Tensor& out);
Results index_select_result(const at::Tensor& x, int64_t dim, const at::Tensor& index);
Results embedding_result(const at::Tensor& weight, const at::Tensor& indices);

}  // namespace torch_ort::aten_ops
