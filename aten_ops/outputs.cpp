#include "aten_ops/outputs.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/native/Resize.h>

namespace torch_ort::aten_ops {

const at::Tensor& Outputs::at(size_t index) {
  if (index >= tensors_.size()) tensors_.resize(index + 1);
  return tensors_[index];
}

at::Tensor Outputs::release(size_t index) {
  return unwanted_[index] ? at::Tensor() : std::move(tensors_[index]);
}

void Outputs::set(size_t index, at::IntArrayRef sizes, at::IntArrayRef strides,
                  at::ScalarType dtype) {
  if (variant_ == Variant::Functional) {
    if (index >= tensors_.size()) tensors_.resize(index + 1);
    tensors_[index] = allocate_(sizes, strides, dtype, device_);
    return;
  }
  const at::Tensor& tensor = tensors_[index];
  const caffe2::TypeMeta type = c10::scalarTypeToTypeMeta(dtype);
  if (variant_ == Variant::InPlace) {
    TORCH_CHECK(tensor.dtype() == type, "Bad in-place call: input tensor dtype ", tensor.dtype(),
                " and output tensor dtype ", type, " should match");
    TORCH_CHECK(tensor.sizes() == sizes, "Bad in-place call: input tensor size ", tensor.sizes(),
                " and output tensor size ", sizes, " should match");
    return;
  }
  TORCH_CHECK(tensor.dtype() == type, "Expected out tensor to have dtype ", type, ", but got ",
              tensor.dtype(), " instead");
  if (at::native::resize_output(tensor, sizes) && !strides.empty()) {
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  }
}

bool Outputs::set_all(const Results& results) {
  if (results.empty()) return false;
  for (size_t index = 0; index < tensors_.size(); ++index) {
    const at::Tensor& given = tensors_[index];
    if (given.scalar_type() != results[index].dtype && !results[index].casts_freely) return false;
    if (variant_ == Variant::InPlace && given.sizes() != results[index].sizes) return false;
  }
  for (size_t index = 0; index < results.size(); ++index) {
    const Result& result = results[index];
    unwanted_[index] = !result.wanted;
    if (result.existing.defined()) {
      tensors_.push_back(result.existing);
    } else {
      const bool is_given = variant_ != Variant::Functional;
      set(index, result.sizes, result.strides,
          is_given ? tensors_[index].scalar_type() : result.dtype);
    }
  }
  return true;
}

bool Outputs::overlap(Arguments arguments, bool is_pointwise) const {
  const auto overlaps = [&](const c10::IValue& argument) {
    if (!argument.isTensor() || !argument.toTensor().defined()) return false;
    return std::ranges::any_of(tensors_, [&](const at::Tensor& given) {
      const auto status = at::get_overlap_status(given, argument.toTensor());
      return status == at::MemOverlapStatus::Partial ||
             (status == at::MemOverlapStatus::Full && !is_pointwise);
    });
  };
  return std::ranges::any_of(
      arguments.slice(variant_ == Variant::InPlace ? 1 : 0), [&](const c10::IValue& argument) {
        return argument.isOptionalTensorList() ? std::ranges::any_of(argument.toListRef(), overlaps)
                                               : overlaps(argument);
      });
}

}  // namespace torch_ort::aten_ops
