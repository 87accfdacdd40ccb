#include "runtime/graph/pooling.h"

#include "runtime/graph/ops.h"

namespace torch_ort::graph {
namespace {

Value as_planes(Value x, int64_t axes) {
  const std::span<const Dim> shape = x.shape();
  return reshape(x, {product(shape.first(shape.size() - axes)), product(shape.last(axes))});
}

}  // namespace

// A tap that falls in the padding repeats the window's nearest real one, which cannot change a
// maximum.
Values window_taps(Value x, const Shape& pooled, const Attributes& pooling) {
  Builder& g = x.builder();
  const Node node{.attributes = pooling};
  const Ints& kernel = node.attribute<Ints>("kernel_shape");
  const int64_t axes = std::ssize(kernel);
  Values taps;
  for (int64_t axis = 0; axis < axes; ++axis) {
    const int64_t dilation = node.attribute<Ints>("dilations")[axis];
    const Value end = g.size(x.size(axis - axes) - 1);
    const Value origin =
        unsqueeze(iota(g, pooled.end()[axis - axes]), 1) * node.attribute<Ints>("strides")[axis] -
        node.attribute<Ints>("pads")[axis];
    const Value first = (maximum(-origin, 0) + (dilation - 1)) / dilation;
    const Value tap = minimum(maximum(iota(g, kernel[axis]), first), (end - origin) / dilation);
    taps.push_back(minimum(maximum(origin + tap * dilation, 0), end));
  }
  return taps;
}

Values maxima_of_windows(Value x, const Values& taps, const Shape& pooled) {
  const int64_t axes = std::ssize(taps);
  Value positions = taps[0];
  for (int64_t axis = 1; axis < axes; ++axis) {
    const Value outer = reshape(positions, {positions.size(0), 1, positions.size(1), 1});
    positions = reshape(outer * size_like(outer, x.size(axis - axes)) + unsqueeze(taps[axis], 1),
                        {outer.size(0) * taps[axis].size(0), outer.size(2) * taps[axis].size(1)});
  }
  const Value values = gather(as_planes(x, axes), positions, 1);
  const Value peak = reduce(Op::ReduceMax, values, {2});
  const Value rank =
      where(is_nan(values), -positions, where(values == peak, positions, highest(DType::Int32)));
  const Value found = abs(reduce(Op::ReduceMin, cast(rank, DType::Int32), {2}));
  return {reshape(peak, pooled), reshape(found, pooled)};
}

Values pooling_body(const Node& node, const Values& inputs) {
  const Value x = inputs[0];
  const Shape& shape = node.type.shape;
  if (node.op == Op::MaxPoolWithIndices) {
    const Value indices = maxima_of_windows(x, window_taps(x, shape, node.attributes), shape)[1];
    return {x.builder().add(Op::MaxPool, {x}, node.type, node.attributes),
            cast(indices, DType::Int64)};
  }
  const Value zeros = as_planes(full(x.builder(), {compute_type(x.dtype()), shape}, 0), 2);
  const Value sums = scatter_add(zeros, as_planes(inputs[1], 2), as_planes(widen(x), 2), 1);
  return {cast(reshape(sums, shape), x.dtype())};
}

}  // namespace torch_ort::graph
