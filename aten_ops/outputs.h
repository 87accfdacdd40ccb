#pragma once

#include <ATen/TensorIterator.h>
#include <ATen/core/Tensor.h>

#include <bitset>
#include <optional>
#include <type_traits>

#include "aten_ops/indexing_shapes.h"
#include "aten_ops/layer_shapes.h"
#include "aten_ops/operator.h"
#include "aten_ops/product_shapes.h"
#include "aten_ops/spatial_shapes.h"
#include "aten_ops/torch_version.h"

namespace torch_ort::aten_ops {

// The tensors that a call writes: new ones, `self`, or the out arguments. This is the only thing
// that differs between the three variants of an op.
class Outputs {
 public:
  using Tensors = c10::SmallVector<at::Tensor, 4>;
  using Allocate = at::Tensor (*)(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType,
                                  at::Device);

  Outputs(Variant variant, Tensors given, at::Device device, Allocate allocate)
      : variant_(variant), tensors_(std::move(given)), device_(device), allocate_(allocate) {}

  // A meta class may take this reference before it sets the output.
  const at::Tensor& at(size_t index);
  const Tensors& tensors() const { return tensors_; }
  bool are_all_wanted() const { return unwanted_.none(); }
  // Takes the tensor that the op returns at this place.
  at::Tensor release(size_t index);

  // Allocates, resizes or checks one output, as PyTorch's structured kernels do. Empty strides
  // mean contiguous.
  void set(size_t index, at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype);
  // Sets all the outputs from a shape helper. If the helper declined, or the given tensors do not
  // fit, nothing changes and the answer is false.
  bool set_all(const Results& results);
  // Whether a given tensor shares memory with an argument in a way that PyTorch may refuse.
  bool overlap(Arguments arguments, bool is_pointwise) const;

 private:
  Variant variant_;
  Tensors tensors_;
  at::Device device_;
  Allocate allocate_;
  std::bitset<8> unwanted_;
};

// Optional arguments in the form that meta classes take.
inline at::OptionalScalarRef optional_ref(const std::optional<at::Scalar>& value) {
  return value ? at::OptionalScalarRef(*value) : at::OptionalScalarRef();
}

inline at::OptionalTensorRef optional_ref(const OptionalTensor& value) {
  return value && value->defined() ? at::OptionalTensorRef(*value) : at::OptionalTensorRef();
}

// Runs one of ATen's meta classes, which checks the arguments and finds the outputs' dtype, sizes
// and strides.
template <class Meta, class Tail = MetaSetOutputTail>
class Structured;

template <class Meta, class... Trailing>
class Structured<Meta, SetOutputTail<Trailing...>> final : public Meta {
 public:
  explicit Structured(Outputs& outputs) : outputs_(outputs) {}

  const at::Tensor& maybe_get_output(int64_t index) override { return outputs_.at(index); }

  void set_output_strided(int64_t index, at::IntArrayRef sizes, at::IntArrayRef strides,
                          at::TensorOptions options, Trailing... trailing) override {
    set_output_raw_strided(index, sizes, strides, options, trailing...);
  }

  void set_output_raw_strided(int64_t index, at::IntArrayRef sizes, at::IntArrayRef strides,
                              at::TensorOptions options,
                              [[maybe_unused]] Trailing... trailing) override {
    const at::ScalarType dtype = options.dtype().toScalarType();
    if (const auto format = options.memory_format_opt(); format && strides.empty()) {
      outputs_.set(index, sizes, in_format(at::DimVector(sizes), *format, dtype).strides, dtype);
    } else {
      outputs_.set(index, sizes, strides, dtype);
    }
    if constexpr (std::is_base_of_v<at::TensorIteratorBase, Meta>) {
      Meta::set_output_raw_strided(index, sizes, strides, options, trailing...);
    }
  }

 private:
  Outputs& outputs_;
};

}  // namespace torch_ort::aten_ops
