#include "runtime/plan/views.h"

#include "runtime/graph/size_queries.h"

namespace torch_ort::runtime::plan {

using namespace graph;

std::optional<Placement> view_of(const Node& view, const Shape& sizes, Placement input) {
  Shape& strides = input.strides;
  if (view.op == Op::Transpose) {
    strides = permuted(strides, view.attribute<Ints>("perm"));
  } else if (view.op == Op::Expand) {
    strides = broadcast_strides(sizes, strides, view.type.shape.size());
  } else if (view.op == Op::Slice) {
    for (size_t axis = 0; axis < strides.size(); ++axis) {
      input.offset += view.sizes[0][axis] * strides[axis];
      strides[axis] *= view.sizes[1][axis];
    }
  } else if (auto reshaped = reshaped_strides(sizes, strides, view.type.shape)) {
    strides = std::move(*reshaped);
  } else {
    return std::nullopt;
  }
  return input;
}

std::optional<Shape> reshaped_strides(const Shape& sizes, const Shape& strides,
                                      const Shape& target) {
  if (product(target) == 0) return std::nullopt;
  Shape result(target.size(), 1);
  int64_t next = std::ssize(sizes) - 1;  // the innermost source axis that is not used up
  Dim run = 1;                           // the elements left in the current evenly spaced run
  Dim stride = 1;
  for (int64_t axis = std::ssize(target) - 1; axis >= 0; --axis) {
    for (; !always_divides(target[axis], run); --next) {
      ensure(next >= 0, "a reshape changes the number of elements");
      if (sizes[next] == 1) continue;
      if (always_equal(run, 1)) stride = strides[next];
      if (!always_equal(strides[next], stride * run)) return std::nullopt;
      run *= sizes[next];
    }
    result[axis] = stride;
    stride *= target[axis];
    run = run / target[axis];
  }
  return result;
}

Shape broadcast_strides(const Shape& sizes, const Shape& strides, size_t rank) {
  Shape result(rank - sizes.size(), 0);
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    result.push_back(sizes[axis] == 1 ? 0 : strides[axis]);
  }
  return result;
}

bool are_same_strides(const Shape& sizes, const Shape& a, const Shape& b) {
  return always_equal(broadcast_strides(sizes, a, sizes.size()),
                      broadcast_strides(sizes, b, sizes.size()));
}

}  // namespace torch_ort::runtime::plan
