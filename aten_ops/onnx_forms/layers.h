#pragma once

// ONNX's own ops for the layers of float32 networks.

#include <cmath>

#include "aten_ops/onnx_forms/form.h"
#include "aten_ops/rules/convolution.h"
#include "aten_ops/rules/reduction.h"

namespace torch_ort::aten_ops {

inline bool is_float_layer(const Call& call, Value x) {
  return x.dtype() == DType::Float32 && call.result().dtype == DType::Float32 && x.numel() != 0;
}

inline Formed activation(const Call& call, std::string op, Value x, Attributes attributes = {}) {
  if (!is_float_layer(call, x)) return {};
  return onnx_op(std::move(op), {x}, x.type(), std::move(attributes));
}

// ONNX Runtime's Sigmoid is right to 1e-7, which will do for a gate, but not for a logarithm.
inline Formed rough_sigmoid(const Call& call, const File& file, Value x) {
  return file.needs_relative_accuracy ? Formed() : activation(call, "Sigmoid", x);
}

inline Formed gate(const Call& call, const File& file, Value x) {
  return file.feeds_only_products ? rough_sigmoid(call, file, x) : Formed();
}

inline Formed swish(const Call& call, const File& file, Value x) {
  const Formed sigmoid = rough_sigmoid(call, file, x);
  return sigmoid ? x * *sigmoid : Formed();
}

inline Formed leaky_relu(const Call& call, Value x, Value slope) {
  const auto alpha = literal_of(slope);
  return alpha ? activation(call, "LeakyRelu", x, {{"alpha", *alpha}}) : Formed();
}

inline Formed clip(const Call& call, Value x, std::optional<Value> low, std::optional<Value> high) {
  const double least = low ? literal_of(*low).value_or(kNaN) : kNaN;
  const double most = high ? literal_of(*high).value_or(kNaN) : kNaN;
  if (!is_float_layer(call, x) || !(least <= most)) return {};
  Builder& g = call.builder();
  return onnx_op("Clip", {x, g.constant(x.dtype(), least), g.constant(x.dtype(), most)}, x.type());
}

// By this, runtimes know a GELU that a model spells out.
inline Formed cube(const Call& call, Value x, Value exponent) {
  return is_float_layer(call, x) && is_constant(exponent, 3) ? pow(x, 3) : Formed();
}

inline bool comes_from_convolution(Value x) {
  while (x.node().op != Op::Conv && !x.node().inputs.empty()) {
    Value widest = x.input(0);
    for (size_t i = 1; i < x.node().inputs.size(); ++i) {
      if (x.input(i).rank() > widest.rank()) widest = x.input(i);
    }
    x = widest;
  }
  return x.node().op == Op::Conv;
}

inline Formed reduce_mean(const Call& call, const File& file, Value x,
                          const std::optional<Ints>& dim) {
  if (!is_float_layer(call, x) || x.rank() == 0 || !dim || dim->empty()) return {};
  Ints axes = reduced_axes(x, dim);
  std::ranges::sort(axes);
  const Dim count = product(permuted(x.shape(), axes));
  const bool is_innermost = axes[0] == x.rank() - std::ssize(axes);
  const bool is_pooling = is_innermost && axes.size() == 2 && x.rank() == 4;
  const Shape& shape = call.result().shape;
  // Longer ones are summed in float64, as runtime/ort/workarounds.cpp explains.
  const bool is_short = count.is_number() && count < (is_innermost ? 32768 : 2048);
  if (is_short && is_pooling) {
    const TensorType pooled{x.dtype(), {x.size(0), x.size(1), 1, 1}};
    return reshape(onnx_op("GlobalAveragePool", {x}, pooled), shape);
  }
  // Only the rule gives NaN for no terms. A convolution has refused an image with none.
  if (!is_short && !(is_pooling && comes_from_convolution(x) && !file.depends_on_values(count)))
    return {};
  for (int64_t& axis : axes) axis -= x.rank();
  const DType dtype = is_short ? DType::Float32 : DType::Float64;
  return cast(onnx_op("ReduceMean", {cast(x, dtype), size_vector(call.builder(), to_shape(axes))},
                      {dtype, shape}, {{"keepdims", int64_t{std::ssize(shape) == x.rank()}}}),
              DType::Float32);
}

struct AveragePooling {
  Ints kernel;
  Ints stride;
  Ints padding;
  bool ceil_mode;
  bool counts_padding;
  std::optional<int64_t> divisor;
};

inline Formed average_pooling(const Call& call, Value x, int64_t axes,
                              const AveragePooling& given) {
  if (!is_float_layer(call, x) || x.rank() != axes + 2 || given.divisor) return {};
  const Ints kernel = per_axis(given.kernel, axes);
  const Window window(axes, given.stride.empty() ? kernel : given.stride, given.padding, {1});
  const bool counts_padding = given.counts_padding && std::ranges::max(window.padding) > 0;
  for (int64_t axis = 0; given.ceil_mode && axis < axes; ++axis) {
    const bool may_drop_a_window = kernel[axis] < window.padding[axis] + window.stride[axis];
    if (counts_padding || may_drop_a_window) return {};
  }
  Attributes attributes = window.attributes();
  attributes.back() = {"kernel_shape", kernel};  // in place of the dilations
  attributes.insert(attributes.end(), {{"ceil_mode", int64_t{given.ceil_mode}},
                                       {"count_include_pad", int64_t{counts_padding}}});
  return onnx_op("AveragePool", {x}, call.result(), std::move(attributes));
}

inline Formed adaptive_average_pooling(const Call& call, const File& file, Value x) {
  if (!is_float_layer(call, x) || x.rank() != 4) return {};
  Ints kernel;
  for (const int64_t axis : {2, 3}) {
    const Dim& output = call.result().shape[axis];
    const Dim ratio = file.sizes.simplify(x.size(axis) / output);
    if (!ratio.is_number() || file.sizes.simplify(ratio * output - x.size(axis)) != 0) return {};
    kernel.push_back(ratio.number());
  }
  if (kernel == Ints{1, 1}) return x;
  return onnx_op("AveragePool", {x}, call.result(),
                 {{"kernel_shape", kernel}, {"strides", kernel}});
}

// `attributes` are those of convolution_attributes().
inline Formed transposed_convolution(const Call& call, Value x, Value weight,
                                     std::optional<Value> bias, const Shape& output_padding,
                                     Attributes attributes) {
  if (!is_float_layer(call, x)) return {};
  // ONNX Runtime takes only an output padding that is less than the stride.
  Ints extra = per_axis(to_ints(output_padding), x.rank() - 2);
  const Ints strides = Node{.attributes = attributes}.attribute<Ints>("strides");
  std::ranges::transform(extra, strides, extra.begin(), std::modulus<>());
  OptionalValues operands{with_added_windows(x, output_padding, attributes), weight};
  if (bias) operands.push_back(bias);
  attributes.emplace_back("output_padding", extra);
  return onnx_op("ConvTranspose", operands, call.result(), std::move(attributes));
}

inline Formed antialiased_resizing(const Call& call, const File& file, Value x, std::string mode,
                                   bool is_placed_otherwise) {
  if (!is_float_layer(call, x) || is_placed_otherwise || file.opset < 18) return {};
  return onnx_op("Resize", {x, {}, {}, size_vector(call.builder(), call.result().shape)},
                 call.result(),
                 {{"mode", std::move(mode)},
                  {"antialias", 1},
                  {"exclude_outside", 1},
                  {"cubic_coeff_a", -0.5}});
}

// ONNX Runtime divides by a scale where PyTorch multiplies by its inverse. A rounding between the
// two would move a pixel or change a size, so only exact factors are taken. `scales` are from the
// last axis backward.
inline Formed resizing(const Call& call, Value x, const std::string& mode, bool align_corners,
                       const std::vector<std::optional<double>>& scales) {
  if (!is_float_layer(call, x)) return {};
  Builder& g = call.builder();
  const Shape& shape = call.result().shape;
  const bool is_nearest = mode == "nearest";
  Values factors(2, full(g, {DType::Float32, {1}}, 1));
  for (int64_t axis = 2; axis < x.rank() && (scales[0] || is_nearest); ++axis) {
    const auto given = scales[x.rank() - 1 - axis];
    // A dynamic size throws here, and the rule is taken.
    const double factor = given ? *given
                                : static_cast<double>(shape[axis].number()) /
                                      static_cast<double>(x.size(axis).number());
    int exponent = 0;
    const bool is_power_of_two = std::frexp(factor, &exponent) == 0.5;
    if (!is_power_of_two && (is_nearest || factor != std::floor(factor))) return {};
    factors.push_back(full(g, {DType::Float32, {1}}, factor));
  }
  const char* placement = align_corners ? "align_corners" : "half_pixel";
  Attributes attributes{{"mode", mode},
                        {"coordinate_transformation_mode", is_nearest ? "asymmetric" : placement}};
  if (is_nearest) attributes.emplace_back("nearest_mode", "floor");
  const OptionalValues operands = scales[0] ? OptionalValues{x, {}, concat(factors, 0)}
                                            : OptionalValues{x, {}, {}, size_vector(g, shape)};
  return onnx_op("Resize", operands, call.result(), std::move(attributes));
}

// The form that runtimes know. GroupNormalization's own body loses digits to a large mean.
inline Formed instance_norm_of_groups(const Call& call, const File& file, Value x,
                                      std::optional<Value> weight, std::optional<Value> bias,
                                      int64_t groups, double epsilon) {
  if (!is_float_layer(call, x)) return {};
  Builder& g = call.builder();
  const Dim per_group = x.size(1) / groups * product(std::span(x.shape()).subspan(2));
  const TensorType type{x.dtype(), {x.size(0), groups, per_group}};
  const bool is_plain =
      !x.numel().is_number() && std::ranges::none_of(x.shape(), file.depends_on_values);
  const Value grouped = reshape(x, type.shape);
  const auto each = [&](int64_t number) { return full(g, {x.dtype(), {groups}}, number); };
  Value y =
      onnx_op("InstanceNormalization", {grouped, each(1), each(0)}, type, {{"epsilon", epsilon}});
  y = is_plain ? onnx_op("Reshape", {y, onnx_op("Shape", {x}, {DType::Int64, {x.rank()}})},
                         x.type(), {{"allowzero", 1}})
               : reshape(y, x.shape());
  if (weight) y = y * along_axis(cast(*weight, x.dtype()), 1, x.rank());
  return bias ? y + along_axis(cast(*bias, x.dtype()), 1, x.rank()) : y;
}

inline bool may_hold(Value x, float number) {
  const Op op = x.node().op;
  if (const auto literal = literal_of(x)) return static_cast<float>(*literal) == number;
  if (op == Op::Where) return may_hold(x.input(1), number) || may_hold(x.input(2), number);
  const bool passes_on = kind_of(op) == OpKind::View || (op == Op::Cast && literal_of(x.input(0)));
  return !passes_on || may_hold(x.input(0), number);
}

// Attention for opsets that lack the op. Unlike the rule, it makes no further pass over the scores:
// the mask, which layers share, says which queries see no key and must give zeros. Query heads that
// share keys are multiplied as the rows of one matrix, so keys and values are not repeated.
inline Value spelled_out_attention(Value query, Value key, Value value, std::optional<Value> mask,
                                   bool is_causal, std::optional<double> scale) {
  Builder& g = query.builder();
  const Shape shape{query.size(0), query.size(1), query.size(2), key.size(2)};
  const auto by_key_head = [&](Value x) {
    return reshape(x, {x.size(0), key.size(1), x.size(1) / key.size(1) * x.size(2), x.size(3)});
  };
  const Value factor =
      scale ? g.constant(query.dtype(), *scale) : 1 / sqrt(size_like(query, query.size(3)));
  Value scores = reshape(matmul(by_key_head(query), swap_axes(key, 2, 3)) * factor, shape);
  std::optional<Value> sees_keys;
  if (is_causal) {
    const Value visible = coordinates(g, shape, 3) <= coordinates(g, shape, 2);
    mask = where(visible, g.constant(query.dtype(), 0), -kInfinity);
  } else if (mask && may_hold(*mask, -std::numeric_limits<float>::infinity())) {
    sees_keys = any(*mask != -kInfinity, {mask->rank() - 1});
    mask = maximum(*mask, where(*sees_keys, g.constant(query.dtype(), -kInfinity), 0));
  }
  if (mask) scores = scores + *mask;
  const Value weights = g.add(Op::Softmax, {scores}, scores.type(), {{"axis", 3}});
  const Value output = reshape(matmul(by_key_head(weights), value), query.shape());
  return sees_keys ? output * cast(*sees_keys, output.dtype()) : output;
}

inline Formed fused_attention(const Call& call, const File& file, Value query, Value key,
                              Value value, std::optional<Value> given_mask, bool is_causal,
                              std::optional<double> scale) {
  if (!is_float_layer(call, query) || scale.value_or(1) <= 0) return {};
  if (file.opset < 23) {
    if (given_mask && (is_causal || given_mask->rank() == 0)) return {};
    return spelled_out_attention(query, key, value, given_mask, is_causal, scale);
  }
  Attributes attributes{{"is_causal", int64_t{is_causal}}};
  if (scale) attributes.emplace_back("scale", *scale);
  if (!given_mask) return onnx_op("Attention", {query, key, value}, call.result(), attributes);
  // ONNX Runtime takes the lowest number for -inf, so that a row of it would give zeros.
  constexpr float kLowest = std::numeric_limits<float>::lowest();
  Value mask = *given_mask;
  if (may_hold(mask, kLowest)) {
    mask = onnx_op("Where",
                   {mask == kLowest,
                    call.builder().constant(mask.dtype(), std::nextafter(kLowest, 0.0F)), mask},
                   mask.type());
  }
  // The op broadcasts a mask over batches and heads only.
  Shape shape(mask.shape().begin(), mask.shape().end() - std::min<int64_t>(mask.rank(), 2));
  shape.insert(shape.end(), {query.size(2), key.size(2)});
  return onnx_op("Attention", {query, key, value, expand(mask, shape)}, call.result(), attributes);
}

// The modes are as PyTorch numbers them: only bilinear, with zeros or the border outside.
inline Formed grid_sampling(const Call& call, const File& file, Value x, Value grid,
                            int64_t interpolation, int64_t padding, bool align_corners) {
  if (!is_float_layer(call, x) || x.rank() != 4 || interpolation != 0 || padding == 2) return {};
  // ONNX Runtime turns a coordinate into an integer, which may overflow. Beyond 4, all is outside.
  const Value sampled = onnx_op("GridSample", {x, minimum(maximum(grid, -4), 4)}, call.result(),
                                {{"mode", std::string(file.opset >= 20 ? "linear" : "bilinear")},
                                 {"padding_mode", std::string(padding == 0 ? "zeros" : "border")},
                                 {"align_corners", int64_t{align_corners}}});
  if (padding != 0) return sampled;
  const Value nan_unless_finite = sum(grid * 0, {3});
  return sampled + reshape(nan_unless_finite, {grid.size(0), 1, grid.size(1), grid.size(2)});
}

}  // namespace torch_ort::aten_ops
