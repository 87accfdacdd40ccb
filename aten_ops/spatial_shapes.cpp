#include "aten_ops/spatial_shapes.h"

#include <ATen/native/Pool.h>

#include <algorithm>

namespace torch_ort::aten_ops {
namespace {

at::MemoryFormat convolution_format(const at::Tensor& x, const at::Tensor& weight) {
  const at::MemoryFormat format = x.suggest_memory_format();
  return format == at::MemoryFormat::Contiguous ? weight.suggest_memory_format() : format;
}

// The size of a convolution's result along one spatial axis, or 0 if the arguments are not valid.
int64_t convolved_size(int64_t size, int64_t kernel, const Convolution& convolution, int64_t axis) {
  const auto of = [axis](at::IntArrayRef list) { return list[list.size() == 1 ? 0 : axis]; };
  const int64_t stride = of(convolution.stride);
  const int64_t padding = of(convolution.padding);
  const int64_t reach = of(convolution.dilation) * (kernel - 1) + 1;
  if (stride < 1 || of(convolution.dilation) < 1 || padding < 0) return 0;
  if (!convolution.transposed)
    return size + 2 * padding < reach ? 0 : (size + 2 * padding - reach) / stride + 1;
  const int64_t extra = of(convolution.output_padding);
  if (extra < 0 || extra >= std::max(stride, of(convolution.dilation))) return 0;
  return (size - 1) * stride - 2 * padding + reach + extra;
}

bool all_positive(at::IntArrayRef sizes) {
  return std::all_of(sizes.begin(), sizes.end(), [](int64_t size) { return size > 0; });
}

// How many places a window has along each axis, or nothing if the arguments are not valid.
at::DimVector window_counts(at::IntArrayRef space, const Sliding& sliding, bool ceil_mode) {
  const auto& [kernel, stride, padding, dilation] = sliding;
  for (const at::IntArrayRef list : {kernel, stride, padding, dilation}) {
    if (list.size() != space.size()) return {};
  }
  if (!all_positive(kernel) || !all_positive(stride) || !all_positive(dilation)) return {};
  at::DimVector counts;
  for (size_t axis = 0; axis < space.size(); ++axis) {
    if (padding[axis] < 0) return {};
    counts.push_back(at::native::pooling_output_shape_pad_lr(
        space[axis], kernel[axis], padding[axis], padding[axis], stride[axis], dilation[axis],
        ceil_mode));
  }
  return all_positive(counts) ? counts : at::DimVector();
}

}  // namespace

static Results convolved(const at::Tensor& x, const at::Tensor& weight, const OptionalTensor& bias,
                         const Convolution& convolution) {
  const auto& [stride, padding, dilation, transposed, output_padding, groups] = convolution;
  if (x.dim() < 3 || x.dim() > 5 || weight.dim() != x.dim()) return {};
  if (x.numel() == 0 || weight.numel() == 0 || groups < 1 || weight.size(0) % groups != 0)
    return {};
  int64_t inputs = weight.size(1) * groups;
  int64_t outputs = weight.size(0);
  if (transposed) std::swap(inputs, outputs);
  if (x.size(1) != inputs) return {};
  if (is_given(bias) && !matches(*bias, {{outputs}, {}, x.scalar_type()})) return {};
  for (const at::IntArrayRef list : {stride, padding, dilation, output_padding}) {
    if (list.size() != 1 && std::ssize(list) != x.dim() - 2) return {};
  }

  at::DimVector sizes{x.size(0), outputs};
  for (int64_t axis = 2; axis < x.dim(); ++axis) {
    sizes.push_back(convolved_size(x.size(axis), weight.size(axis), convolution, axis - 2));
    if (sizes.back() < 1) return {};
  }
  return {in_format(sizes, convolution_format(x, weight), x.scalar_type())};
}

Results convolution_result(const at::Tensor& x, const at::Tensor& weight,
                           const OptionalTensor& bias, const Convolution& convolution) {
  return floating(x, weight) ? convolved(x, weight, bias, convolution) : Results{};
}

Results integer_convolution_result(const at::Tensor& x, const at::Tensor& weight,
                                   const at::Tensor& zero, const Convolution& convolution) {
  const Results sums = convolved(x, weight, {}, convolution);
  const bool fits = x.scalar_type() == at::kByte && same_dtype(x, zero) && zero.numel() == 1 &&
                    weight.scalar_type() == at::kChar;
  return fits && !sums.empty() ? sized(sums[0].sizes, at::kInt) : Results{};
}

Results convolution_gradients(const at::Tensor& grad, const at::Tensor& x, const at::Tensor& weight,
                              const Convolution& convolution) {
  const Results forward = convolution_result(x, weight, {}, convolution);
  if (forward.empty() || !matches(grad, forward[0])) return {};
  const auto gradient_like = [&](const at::Tensor& operand) {
    return in_format(at::DimVector(operand.sizes()), convolution_format(x, weight),
                     x.scalar_type());
  };
  return {gradient_like(x), gradient_like(weight), {{grad.size(1)}, {}, x.scalar_type()}};
}

Results gradient_of(const at::Tensor& x, const at::Tensor& grad, const Results& forward) {
  return forward.empty() || !matches(grad, forward[0]) ? Results{} : Results{same_as(x)};
}

at::IntArrayRef last_sizes(const at::Tensor& x, int64_t axes) {
  return x.dim() < axes ? at::IntArrayRef() : x.sizes().slice(x.dim() - axes);
}

Results resized(const at::Tensor& x, at::IntArrayRef space, size_t axes) {
  const int64_t leading = x.dim() - static_cast<int64_t>(axes);
  if (leading < 1 || leading > 2 || space.size() != axes || !floating(x)) return {};
  if (!all_positive(x.sizes().slice(leading - 1)) || !all_positive(space)) return {};
  at::DimVector sizes(x.sizes());
  std::copy(space.begin(), space.end(), sizes.begin() + leading);
  return {leading == 2 ? in_format_of(x, sizes) : Result{sizes, {}, x.scalar_type()}};
}

Results contiguous(Results results) {
  for (Result& each : results) each.strides.clear();
  return results;
}

Results pooled(const at::Tensor& x, size_t axes, const Sliding& sliding, bool ceil_mode) {
  const auto per_axis = [axes](at::IntArrayRef list) {
    return list.size() == 1 ? at::DimVector(axes, list[0]) : at::DimVector(list);
  };
  const auto kernel = per_axis(sliding.kernel);
  const auto stride = sliding.stride.empty() ? kernel : per_axis(sliding.stride);
  const auto padding = per_axis(sliding.padding);
  const auto counts =
      window_counts(last_sizes(x, static_cast<int64_t>(axes)),
                    {kernel, stride, padding, per_axis(sliding.dilation)}, ceil_mode);
  for (size_t axis = 0; axis < counts.size(); ++axis) {
    if (padding[axis] > kernel[axis] / 2) return {};
  }
  Results results = resized(x, counts, axes);
  // PyTorch's kernels take one volume as a batch of one, and so keep its channels last.
  if (axes == 3 && x.dim() == 4 && !results.empty() && x.size(0) > 1 && x.stride(0) == 1) {
    results[0].strides = {1, counts[1] * counts[2] * x.size(0), counts[2] * x.size(0), x.size(0)};
  }
  return results;
}

Results unpooled(const at::Tensor& x, const at::Tensor& indices, at::IntArrayRef space,
                 size_t axes) {
  if (indices.scalar_type() != at::kLong || indices.sizes() != x.sizes()) return {};
  return resized(x, space, axes);
}

Results padded(const at::Tensor& x, at::IntArrayRef padding, size_t axes, bool reflects) {
  at::DimVector space(last_sizes(x, static_cast<int64_t>(axes)));
  if (space.size() != axes || padding.size() != 2 * axes) return {};
  for (size_t pair = 0; pair < axes; ++pair) {
    int64_t& size = space[axes - 1 - pair];
    if (reflects && std::max(padding[2 * pair], padding[2 * pair + 1]) >= size) return {};
    size += padding[2 * pair] + padding[2 * pair + 1];
  }
  return resized(x, space, axes);
}

Results columns_of_image(const at::Tensor& image, const Sliding& sliding) {
  const auto counts = window_counts(last_sizes(image, 2), sliding, /*ceil_mode=*/false);
  if (resized(image, counts, 2).empty()) return {};
  at::DimVector sizes(image.sizes().slice(0, image.dim() - 2));
  sizes.back() *= c10::multiply_integers(sliding.kernel);
  sizes.push_back(c10::multiply_integers(counts));
  return sized(sizes, image.scalar_type());
}

Results image_of_columns(const at::Tensor& columns, at::IntArrayRef plane, const Sliding& sliding) {
  const auto counts = window_counts(plane, sliding, /*ceil_mode=*/false);
  if (counts.size() != 2 || !all_positive(plane) || resized(columns, 1, 1).empty()) return {};
  const int64_t taps = c10::multiply_integers(sliding.kernel);
  if (columns.size(-1) != c10::multiply_integers(counts) || columns.size(-2) % taps != 0) return {};
  at::DimVector sizes(columns.sizes().slice(0, columns.dim() - 1));
  sizes.back() /= taps;
  sizes.append(plane.begin(), plane.end());
  return sized(sizes, columns.scalar_type());
}

Results grid_samples(const at::Tensor& x, const at::Tensor& grid, int64_t axes) {
  if (!floating(x, grid) || x.dim() != axes + 2 || grid.dim() != x.dim()) return {};
  if (grid.size(0) != x.size(0) || grid.size(-1) != axes || !all_positive(x.sizes().slice(2)))
    return {};
  at::DimVector sizes{x.size(0), x.size(1)};
  sizes.append(grid.sizes().begin() + 1, grid.sizes().end() - 1);
  return sized(sizes, x.scalar_type());
}

bool picks_alike_in_any_layout(const at::Tensor& x,
                               std::initializer_list<std::optional<double>> scales) {
  if (x.dim() != std::ssize(scales) + 2 || x.size(1) <= 3 || x.stride(1) != 1) return true;
  int64_t axis = x.dim();
  return std::ranges::none_of(scales, [&](const std::optional<double>& given) {
    const auto size = static_cast<double>(x.size(--axis));
    const double scale = given.value_or(0);
    return scale > 1 && scale < 3 && scale != 2 &&
           std::floor(size * scale) == size * std::floor(scale);
  });
}

}  // namespace torch_ort::aten_ops
