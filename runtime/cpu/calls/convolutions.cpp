// Convolutions as contractions. An image is padded first, so that every window is alike.

#include "runtime/cpu/calls/convolutions.h"

#include <algorithm>
#include <numeric>

#include "runtime/aten/math_settings.h"
#include "runtime/cpu/calls/contraction.h"
#include "runtime/cpu/calls/images.h"
#include "runtime/cpu/calls/panels.h"
#include "runtime/cpu/calls/windows.h"
#include "runtime/cpu/calls/winograd.h"
#include "runtime/cpu/kernels/dispatch.h"

namespace torch_ort::runtime::cpu {
namespace {

constexpr int64_t kManyWindows = 768;
// So few, such as an image's colours, would be put in the channels-last order one by one.
constexpr int64_t kFewChannels = 4;

// The channels of each group, if windows.h takes such images, and otherwise 0.
int64_t group_width(const graph::Node& node, const Array& input, const Array& output) {
  const int64_t groups = node.attribute<int64_t>("group");
  const bool fits = groups > 1 && input.sizes[1] == output.sizes[1] && input.rank() <= 4;
  return fits ? input.sizes[1] / groups : 0;
}

bool is_narrow(int64_t width) { return width == 1 || kernels().windows.mixer(width) != nullptr; }

bool has_one_tap(const Array& weight, int64_t first_axis, int64_t axes) {
  return std::all_of(&weight.sizes[first_axis], &weight.sizes[first_axis] + axes,
                     [](int64_t size) { return size == 1; });
}

// Images stay narrow if the product can read them so, which needs whole words of channels.
ImageFormat format_for(const Array& images, const Array& other, int64_t groups) {
  const bool has_words = images.sizes[1] / groups % 2 == 0;
  const bool has_pairs = float_arithmetic(images.data.dtype, other.data.dtype) == Arithmetic::Pairs;
  return {has_pairs && has_words ? images.data.dtype : graph::DType::Float32};
}

// With one tap and no padding, a convolution is a product of matrices in any layout.
class Source : public Array {
 public:
  Source(const Array& x, bool is_pointwise, std::span<const int64_t> before,
         std::span<const int64_t> after, ImageFormat format)
      : Array(x) {
    const auto is_zero = [](int64_t pad) { return pad == 0; };
    if (is_pointwise && x.sizes[1] % format.channels_multiple == 0 &&
        std::ranges::all_of(before, is_zero) && std::ranges::all_of(after, is_zero)) {
      return;
    }
    if (x.sizes[1] <= kFewChannels && !is_channels_last(x) && format.channels_multiple == 1 &&
        format.dtype == graph::DType::Float32) {
      pad_planes(x, before, after);
    } else {
      Array::operator=(copy_.emplace(x, before, after, ChannelsLast::Contents::Copied, format));
    }
  }

  // Where the first window starts.
  Elements corner(std::span<const int64_t> padding) const {
    return data + -std::inner_product(padding.begin(), padding.end(), &strides[2], int64_t{0});
  }

 private:
  // The channels count as one more axis of an image that has a single channel.
  void pad_planes(Array x, std::span<const int64_t> before, std::span<const int64_t> after) {
    const auto with_channels = [](std::span<const int64_t> pads) {
      Numbers all{0};
      all.append(pads.begin(), pads.end());
      return all;
    };
    x.sizes.insert(x.sizes.begin() + 1, 1);
    x.strides.insert(x.strides.begin() + 1, 1);
    data = copy_.emplace(x, with_channels(before), with_channels(after)).data;
    strides = copy_->strides;
    strides.erase(strides.begin() + 1);
  }

  std::optional<ChannelsLast> copy_;
};

// The depth is given as (taps..., channels), in which a window is in few runs. With few windows, it
// matters more that the weight is read in its own order.
void slide(const graph::Node& node, Contraction x) {
  const MathSettings settings =
      node.settings == graph::kSettingsAtRun ? current_math_settings() : node.settings;
  const bool has_floats = x.arithmetic() == Arithmetic::Floats;
  if (has_floats && !is_deterministic(settings) && contract_by_winograd(x)) return;
  if (has_floats && !x.is_packed && count_of(x.rows) < kManyWindows) follow(x.depth, &Loop::b);
  contract(std::move(x));
}

// The positions of one axis of the input that are `phase` more than a multiple of the stride, and
// the taps that reach them. The gradient's own offsets are those of `a`.
struct Phase {
  Loop positions;
  Loop taps;
  Loop first;  // the offsets of the first position and tap
};

Phase phase_of(const Windows& windows, size_t axis, int64_t phase, const Array& grad,
               const Array& weight, const Array& input) {
  const int64_t stride = windows.strides[axis];
  const int64_t dilation = windows.dilations[axis];
  const int64_t kernel = weight.sizes[axis + 2];
  const auto reach = [&](int64_t tap) { return phase + windows.padding[axis] - tap * dilation; };
  int64_t tap = 0;
  while (tap < kernel && reach(tap) % stride != 0) ++tap;
  const int64_t common = std::gcd(stride, dilation);
  const Loop unit{1, grad.strides[axis + 2], weight.strides[axis + 2], input.strides[axis + 2]};
  return {{divide_up(input.sizes[axis + 2] - phase, stride), unit.a, 0, unit.c * stride},
          {divide_up(kernel - tap, stride / common), -dilation / common * unit.a,
           stride / common * unit.b, 0},
          {1, reach(tap) / stride * unit.a, tap * unit.b, phase * unit.c}};
}

}  // namespace

void convolve(const graph::Node& node, Arrays arrays) {
  const auto& [input, weight, output] = std::tie(arrays[0], arrays[1], arrays.back());
  const Windows windows(node);
  if (is_narrow(group_width(node, input, output))) {
    return filter_channels(windows, input, weight, output);
  }
  const bool is_packed = weight.rank() > input.rank();
  const int64_t axes = input.rank() - 2;
  const int64_t first_tap = is_packed ? 1 : 2;
  const int64_t groups = node.attribute<int64_t>("group");
  ImageFormat format = format_for(input, weight, groups);
  if (node.op == graph::Op::IntConv) {
    format = {graph::DType::UInt8, 1, *static_cast<const uint8_t*>(arrays[2].data.address)};
  }
  if (is_packed) {
    format.channels_multiple = per_word(arithmetic_of(weight.data.dtype));
    if (input.data.dtype == weight.data.dtype) format.dtype = input.data.dtype;
  }
  const Source x(input, has_one_tap(weight, first_tap, axes), windows.padding, windows.padding,
                 format);
  const int64_t inputs = x.sizes[1] / groups;
  const int64_t outputs = output.sizes[1] / groups;

  Contraction product{x.corner(windows.padding), weight.data, output.data};
  product.is_packed = is_packed;
  product.zero = format.filling;
  product.batch = {
      {groups, inputs * x.strides[1], outputs * weight.strides[0], outputs * output.strides[1]}};
  product.rows = {{x.sizes[0], x.strides[0], 0, output.strides[0]}};
  product.columns = {{outputs, 0, weight.strides[0], output.strides[1]}};
  for (int64_t i = 0; i < axes; ++i) {
    const int64_t step = x.strides[i + 2];
    product.rows.push_back(
        {output.sizes[i + 2], step * windows.strides[i], 0, output.strides[i + 2]});
    product.depth.push_back(
        {weight.sizes[first_tap + i], step * windows.dilations[i], weight.strides[first_tap + i]});
  }
  product.depth.push_back({inputs, x.strides[1], weight.strides[is_packed ? axes + 1 : 1]});
  slide(node, std::move(product));
}

void convolve_for_input(const graph::Node& node, Arrays arrays) {
  const auto& [given, weight, input] = std::tie(arrays[0], arrays[1], arrays.back());
  const Windows windows(node);
  if (is_narrow(group_width(node, input, given))) {
    return spread_channels(windows, given, weight, input);
  }
  const size_t axes = windows.strides.size();
  Numbers before;
  Numbers after;
  int64_t phases = 1;
  for (size_t i = 0; i < axes; ++i) {
    const int64_t span = (weight.sizes[i + 2] - 1) * windows.dilations[i];
    const int64_t last = (input.sizes[i + 2] - 1 + windows.padding[i]) / windows.strides[i];
    before.push_back(std::max<int64_t>(span - windows.padding[i], 0) / windows.strides[i]);
    after.push_back(std::max<int64_t>(last + 1 - given.sizes[i + 2], 0));
    phases *= windows.strides[i];
  }
  const int64_t groups = node.attribute<int64_t>("group");
  const Source grad(given, has_one_tap(weight, 2, input.rank() - 2), before, after,
                    format_for(given, weight, groups));
  const int64_t inputs = input.sizes[1] / groups;
  const int64_t outputs = grad.sizes[1] / groups;

  for (int64_t index = 0; index < phases; ++index) {
    Contraction product{grad.data, weight.data, input.data};
    product.batch = {{groups, outputs * grad.strides[1], outputs * weight.strides[0],
                      inputs * input.strides[1]}};
    product.rows = {{input.sizes[0], grad.strides[0], 0, input.strides[0]}};
    product.columns = {{inputs, 0, weight.strides[1], input.strides[1]}};
    for (int64_t i = 0, rest = index; i < std::ssize(before); rest /= windows.strides[i++]) {
      const Phase phase = phase_of(windows, i, rest % windows.strides[i], grad, weight, input);
      product.rows.push_back(phase.positions);
      product.depth.push_back(phase.taps);
      product.a += phase.first.a;
      product.b += phase.first.b;
      product.c += phase.first.c;
    }
    product.depth.push_back({outputs, grad.strides[1], weight.strides[0]});
    slide(node, std::move(product));
  }
}

void convolve_for_weight(const graph::Node& node, Arrays arrays) {
  const auto& [grad, input, weight] = std::tie(arrays[0], arrays[1], arrays.back());
  const Windows windows(node);
  if (group_width(node, input, grad) == 1) return correlate_channels(windows, input, grad, weight);
  const int64_t axes = input.rank() - 2;
  const int64_t groups = node.attribute<int64_t>("group");
  const Source x(input, has_one_tap(weight, 2, axes), windows.padding, windows.padding,
                 format_for(input, grad, groups));
  const int64_t inputs = x.sizes[1] / groups;
  const int64_t outputs = grad.sizes[1] / groups;

  Contraction product{x.corner(windows.padding), grad.data, weight.data};
  product.batch = {
      {groups, inputs * x.strides[1], outputs * grad.strides[1], outputs * weight.strides[0]}};
  product.columns = {{outputs, 0, grad.strides[1], weight.strides[0]}};
  product.depth = {{x.sizes[0], x.strides[0], grad.strides[0]}};
  for (int64_t i = 2; i < x.rank(); ++i) {
    product.rows.push_back(
        {weight.sizes[i], x.strides[i] * windows.dilations[i - 2], 0, weight.strides[i]});
    product.depth.push_back(
        {grad.sizes[i], x.strides[i] * windows.strides[i - 2], grad.strides[i]});
  }
  product.rows.push_back({inputs, x.strides[1], 0, weight.strides[1]});
  // Either the windows or the weight are moved element by element, whichever are fewer.
  if (count_of(product.depth) < outputs) follow(product.rows, &Loop::c);
  contract(std::move(product));
}

}  // namespace torch_ort::runtime::cpu
