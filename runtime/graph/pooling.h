#pragma once

// Max pooling, and the functions MaxPoolWithIndices and MaxPoolGrad. Those take batches of images,
// and have the attributes of ONNX's MaxPool.

#include "runtime/graph/builder.h"

namespace torch_ort::graph {

// For each pooled axis, the coordinates that each window covers, as
// (windows, kernel). `pooling` are MaxPool's attributes.
Values window_taps(Value x, const Shape& pooled, const Attributes& pooling);

// Each window's first maximum, or its last NaN, and the position of that in its plane or volume.
// There are taps for each of the last axes.
Values maxima_of_windows(Value x, const Values& taps, const Shape& pooled);

// The results of a node of either function, in simpler ops. The operands of MaxPoolGrad are a
// gradient and its indices, which are in range.
Values pooling_body(const Node& node, const Values& inputs);

}  // namespace torch_ort::graph
