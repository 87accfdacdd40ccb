#include "runtime/graph/quantized.h"

#include "runtime/graph/ops.h"
#include "runtime/graph/products.h"
#include "runtime/graph/size_queries.h"

namespace torch_ort::graph {
namespace {

// A choice by each bit in turn fuses with the product, where a gather would need a table in memory.
Operand look_up(Value codes, std::span<const float> levels) {
  if (levels.size() == 1) return double{levels[0]};
  const auto half = levels.size() / 2;
  const Value is_low = (codes & half) == 0;
  const Operand high = look_up(codes, levels.last(half));
  if (half > 1) return where(is_low, look_up(codes, levels.first(half)), high);
  return where(is_low, codes.builder().constant(DType::Float32, double{levels[0]}), high);
}

Value levels_of(const QuantizedWeight& weight) {
  const CodeFormat& format = weight.coding();
  if (format.is_signed) return cast(cast(weight.codes, DType::Int8), DType::Float32);
  const Value bytes = cast(cast(weight.codes, DType::UInt8), DType::Float32);
  if (format.bits == 8) return bytes - 128;
  const Value both = unsqueeze(bytes, 2);
  const Value high = floor(both * (1.0 / 16));
  const Value is_low = iota(bytes.builder(), 2) == int64_t{format.is_high_first};
  const Value codes = where(is_low, both - high * 16, high);
  if (format.has_integer_levels) return codes - 8;
  return std::get<Value>(look_up(cast(codes, DType::Int32), format.levels).held);
}

// With a few rows the weight is widened as it is read. With more it may be stored first. In
// float16 it is then scaled beforehand, since that could not hold the unscaled sums.
Value product_with(Value x, const QuantizedWeight& weight) {
  constexpr int64_t kFewRows = 8;
  const bool has_few_rows = has_value(x.size(0)) && always_at_most(x.size(0), kFewRows);
  const DType dtype = has_few_rows ? DType::Float32 : x.dtype();
  const auto times = [&](Value rows) {
    return widen(matmul(cast(x, dtype), swap_axes(cast(rows, dtype), 0, 1)));
  };
  if (!weight.coding().is_signed || weight.block != 0 || weight.zeros || dtype == DType::Float16) {
    return times(dequantize(weight));
  }
  return times(cast(weight.codes, DType::Int8)) * flatten(cast(weight.scales, DType::Float32));
}

// The windows are unfolded into rows of int8.
Value int_conv_body(const Node& node, Value x, Value weight, Value zero) {
  const auto as_signed = [](Value bytes) { return cast(bytes, DType::Int32) - 128; };
  const Shape& shape = node.type.shape;
  const Value center = reshape(as_signed(zero), {});
  Ints channels_last = axis_range(0, x.rank());
  std::rotate(channels_last.begin() + 1, channels_last.begin() + 2, channels_last.end());
  Value windows = transpose(as_signed(x), channels_last);
  Ints order{0};  // from (batch, positions, taps, positions, taps..., channels)
  Ints taps;
  for (int64_t i = 0; i + 2 < x.rank(); ++i) {
    const auto setting = [&](std::string_view name) { return node.attribute<Ints>(name)[i]; };
    const int64_t axis = 1 + 2 * i;
    const Value places = unsqueeze(iota(x.builder(), shape[i + 2]), 1) * setting("strides") +
                         iota(x.builder(), weight.size(i + 2)) * setting("dilations") -
                         setting("pads");
    const Value nearest = minimum(maximum(places, 0), x.builder().size(x.size(i + 2) - 1));
    windows = gather(windows, nearest, axis);
    Shape spread = places.shape();
    spread.resize(windows.rank() - axis, 1);
    if (setting("pads") != 0) windows = where(reshape(places == nearest, spread), windows, center);
    order.push_back(axis);
    taps.push_back(axis + 1);
  }
  order.insert(order.end(), taps.begin(), taps.end());
  order.push_back(windows.rank() - 1);
  const Value filters = reshape(transpose(weight, channels_last),
                                {shape[1], product(std::span(weight.shape()).subspan(1))});
  const Dim pixels = shape[0] * product(std::span(shape).subspan(2));
  const Value rows =
      reshape(cast(transpose(windows, order), DType::Int8), {pixels, filters.size(1)});
  const Value sums = int_matmul(rows, swap_axes(filters, 0, 1)) -
                     center * flatten(sum(cast(filters, DType::Int32), {1}));
  return transpose(reshape(sums, permuted(shape, channels_last)),
                   inverse_permutation(channels_last));
}

}  // namespace

Value dequantize(const QuantizedWeight& weight) {
  const Dim rows = weight.codes.size(0);
  const Dim block = weight.block != 0 ? weight.block : weight.columns();
  const auto per_block = [](Value x) { return unsqueeze(cast(x, DType::Float32), 2); };
  Value levels = reshape(levels_of(weight), {rows, weight.scales.size(1), block});
  if (weight.zeros) levels = levels - per_block(*weight.zeros);
  return reshape(levels * per_block(weight.scales), {rows, weight.columns()});
}

Value quantized_matmul(Value x, const QuantizedWeight& weight, bool may_round) {
  Values inputs{x, weight.codes, weight.scales};
  if (weight.zeros) inputs.push_back(*weight.zeros);
  return x.builder().add(
      Op::QuantizedMatMul, inputs, {DType::Float32, {x.size(0), weight.codes.size(0)}},
      {{"format", weight.format}, {"block", weight.block}, {"may_round", int64_t{may_round}}});
}

Value int_conv(Value x, Value weight, Value zero, Shape shape, Attributes attributes) {
  return x.builder().add(Op::IntConv, {x, weight, zero}, {DType::Int32, std::move(shape)},
                         std::move(attributes));
}

Value quantized_body(const Node& node, const Values& inputs) {
  if (node.op == Op::IntConv) return int_conv_body(node, inputs[0], inputs[1], inputs[2]);
  return product_with(
      inputs[0], {inputs[1], inputs[2], inputs.size() > 3 ? std::optional(inputs[3]) : std::nullopt,
                  node.attribute<std::string>("format"), node.attribute<int64_t>("block")});
}

}  // namespace torch_ort::graph
