#pragma once

// Windows that keep to their own channel, on images of one or two axes.

#include "runtime/cpu/calls/images.h"

namespace torch_ort::runtime::cpu {

// A depthwise convolution, and the gradients of its input and its weight.
void filter_channels(const Windows& windows, const Array& input, const Array& weight,
                     const Array& output);
void spread_channels(const Windows& windows, const Array& grad, const Array& weight,
                     const Array& input);
void correlate_channels(const Windows& windows, const Array& input, const Array& grad,
                        const Array& weight);

// MaxPoolWithIndices, without them.
void pool_maxima(const graph::Node& node, Arrays arrays);

}  // namespace torch_ort::runtime::cpu
