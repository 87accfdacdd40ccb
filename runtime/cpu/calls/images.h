#pragma once

// Batches of images, with the axes (batch, channels, positions...), and the windows on them.

#include "runtime/cpu/calls/array.h"
#include "runtime/cpu/kernels/workspace.h"

namespace torch_ort::runtime::cpu {

// A node's attributes, by axis of the image. The padding is the same on both sides.
struct Windows {
  explicit Windows(const graph::Node& node)
      : strides(node.attribute<graph::Ints>("strides")),
        dilations(node.attribute<graph::Ints>("dilations")),
        padding(node.attribute<graph::Ints>("pads").data(), strides.size()) {}

  std::span<const int64_t> strides;
  std::span<const int64_t> dilations;
  std::span<const int64_t> padding;
};

inline bool is_channels_last(const Array& x) { return x.sizes[1] == 1 || x.strides[1] == 1; }

// How a copy of images is stored.
struct ImageFormat {
  graph::DType dtype = graph::DType::Float32;  // this, or else the images' own
  int64_t channels_multiple = 1;               // that the channels are filled up to
  uint8_t filling = 0;                         // each byte of all that is added
};

// Images in channels-last layout, which go on past their edges. They are a copy, unless `x` is like
// that already.
class ChannelsLast : public Array {
 public:
  enum class Contents : uint8_t { Copied, Unset };

  explicit ChannelsLast(const Array& x, Contents contents = Contents::Copied)
      : ChannelsLast(x, Numbers(x.rank() - 2), Numbers(x.rank() - 2), contents) {}
  ChannelsLast(const Array& x, std::span<const int64_t> before, std::span<const int64_t> after,
               Contents contents = Contents::Copied, ImageFormat format = {});

  void copy_back(const Array& x) const;

 private:
  void fill(const Array& x, std::span<const int64_t> before, const Numbers& padded,
            uint8_t filling) const;

  std::optional<Workspace> memory_;
};

}  // namespace torch_ort::runtime::cpu
