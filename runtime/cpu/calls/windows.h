#pragma once

// Windows that keep to their own channel or narrow group, on images of one or two axes.

#include "runtime/cpu/calls/images.h"

namespace torch_ort::runtime::cpu {

// A convolution with as many outputs as inputs, and the gradient of its input. It is depthwise, or
// has groups that the kernels have a mixer for.
void filter_channels(const Windows& windows, const Array& input, const Array& weight,
                     const Array& output);
void spread_channels(const Windows& windows, const Array& grad, const Array& weight,
                     const Array& input);
// The gradient of a depthwise convolution's weight.
void correlate_channels(const Windows& windows, const Array& input, const Array& grad,
                        const Array& weight);

// MaxPoolWithIndices, without them.
void pool_maxima(const graph::Node& node, Arrays arrays);

}  // namespace torch_ort::runtime::cpu
