#pragma once

#include "aten_ops/rules/resampling.h"

namespace torch_ort::aten_ops {

// One axis of the input of grid_sample(), with the modes as PyTorch numbers them.
struct SampledAxis {
  enum Interpolation : uint8_t { Linear, Nearest, Cubic };
  enum Padding : uint8_t { Zeros, Border, Reflection };

  // The grid runs from -1 to 1.
  Taps taps(Value grid) const {
    const Value length = size_like(grid, size);
    const Value coordinate =
        align_corners ? (grid + 1) / 2 * (length - 1) : ((grid + 1) * length - 1) / 2;
    Taps taps;
    if (interpolation == Linear) taps = linear_taps(padded(coordinate));
    if (interpolation == Nearest) {
      taps = {
          {cast(round(padded(coordinate)), DType::Int64), full(grid.builder(), grid.type(), 1)}};
    }
    if (interpolation == Cubic) {
      taps = cubic_taps(coordinate);
      for (Tap& tap : taps) tap.source = cast(padded(cast(tap.source, grid.dtype())), DType::Int64);
    }
    return taps;
  }

  Value padded(Value x) const {
    if (padding == Reflection) {
      const double edge = align_corners ? 0 : -0.5;
      const Value span = size_like(x, max(align_corners ? size - 1 : size, 1));
      x = edge + span - abs(span - fmod(abs(x - edge), 2 * span));
    }
    return padding == Zeros ? x : within(x, size);
  }

  Dim size;
  int64_t interpolation;
  int64_t padding;
  bool align_corners;
};

inline Value grid_sample(const Call& call, Value input, Value grid, int64_t interpolation,
                         int64_t padding, bool align_corners) {
  Builder& g = call.builder();
  const int64_t axes = input.rank() - 2;
  const Dim points = product(std::span(call.result().shape).subspan(2));
  const Value coordinates = reshape(widen(grid), {grid.size(0), 1, points, axes});
  struct Corner {
    Value position;
    Value weight;
    Value inside;
  };
  std::vector<Corner> corners{{g.constant(DType::Int64, 0), g.constant(coordinates.dtype(), 1),
                               g.constant(DType::Bool, 1)}};
  for (int64_t axis = 0; axis < axes; ++axis) {
    const Dim& size = input.size(axis + 2);
    const Value along =
        reshape(narrow(coordinates, 3, axes - 1 - axis, 1), {grid.size(0), 1, points});
    std::vector<Corner> more;
    for (const auto& [source, share] :
         SampledAxis{size, interpolation, padding, align_corners}.taps(along)) {
      const Value safe = within(source, size);
      for (const auto& [position, weight, inside] : corners) {
        more.push_back(
            {position * g.size(size) + safe, weight * share.value(), inside & (safe == source)});
      }
    }
    corners = std::move(more);
  }
  const Value x =
      reshape(widen(input), {input.size(0), input.size(1), as_rows(input, axes).size(1)});
  Value total = g.constant(x.dtype(), 0);
  for (const auto& [position, weight, inside] : corners) {
    const Value values = gather_elements(x, expand(position, {x.size(0), x.size(1), points}), 2);
    total = total + where(inside, values, 0) * weight;
  }
  return reshape(total, call.result().shape);
}

}  // namespace torch_ort::aten_ops
