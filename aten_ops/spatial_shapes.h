#pragma once

// The shape helpers of ops on images and volumes. They follow the rules in shapes.h.

#include "aten_ops/shapes.h"

namespace torch_ort::aten_ops {

struct Convolution {
  at::IntArrayRef stride;
  at::IntArrayRef padding;
  at::IntArrayRef dilation;
  bool transposed;
  at::IntArrayRef output_padding;
  int64_t groups;
};

Results convolution_result(const at::Tensor& x, const at::Tensor& weight,
                           const OptionalTensor& bias, const Convolution& convolution);
Results integer_convolution_result(const at::Tensor& x, const at::Tensor& weight,
                                   const at::Tensor& zero, const Convolution& convolution);
Results convolution_gradients(const at::Tensor& grad, const at::Tensor& x, const at::Tensor& weight,
                              const Convolution& convolution);

// The gradient of `x`, if `grad` is like the first of the op's results.
Results gradient_of(const at::Tensor& x, const at::Tensor& grad, const Results& forward);

// The last `axes` sizes of a tensor, or none if it has too few.
at::IntArrayRef last_sizes(const at::Tensor& x, int64_t axes);
// Channels, with or without a batch, whose other axes become `space`.
Results resized(const at::Tensor& x, at::IntArrayRef space, size_t axes);
// The same results, in the default layout.
Results contiguous(Results results);

struct Sliding {
  at::IntArrayRef kernel;
  at::IntArrayRef stride;
  at::IntArrayRef padding;
  at::IntArrayRef dilation;
};

Results pooled(const at::Tensor& x, size_t axes, const Sliding& sliding, bool ceil_mode);
Results unpooled(const at::Tensor& x, const at::Tensor& indices, at::IntArrayRef space,
                 size_t axes);
// Padding that repeats elements, from the last axis backward. A reflection must stay inside.
Results padded(const at::Tensor& x, at::IntArrayRef padding, size_t axes, bool reflects);
Results columns_of_image(const at::Tensor& image, const Sliding& sliding);
Results image_of_columns(const at::Tensor& columns, at::IntArrayRef plane, const Sliding& sliding);
Results grid_samples(const at::Tensor& x, const at::Tensor& grid, int64_t axes);

// False where the CPU's nearest resampling picks other pixels because its input is channels-last,
// which a rule cannot know. `scales` go from the last axis backward.
bool picks_alike_in_any_layout(const at::Tensor& x,
                               std::initializer_list<std::optional<double>> scales);

}  // namespace torch_ort::aten_ops
