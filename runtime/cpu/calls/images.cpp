#include "runtime/cpu/calls/images.h"

#include <algorithm>
#include <cstring>

#include "runtime/cpu/calls/loops.h"

namespace torch_ort::runtime::cpu {

ChannelsLast::ChannelsLast(const Array& x, std::span<const int64_t> before,
                           std::span<const int64_t> after, Contents contents, ImageFormat format)
    : Array(x) {
  sizes[1] = round_up(sizes[1], format.channels_multiple);
  Numbers padded = sizes;
  for (size_t i = 0; i < before.size(); ++i) padded[i + 2] += before[i] + after[i];
  if (padded == x.sizes && is_channels_last(x) && data.dtype == format.dtype) return;
  strides[1] = 1;
  int64_t count = sizes[1];
  for (int64_t axis = rank() - 1; axis > 1; count *= padded[axis--]) strides[axis] = count;
  strides[0] = count;
  data = {memory_.emplace(divide_up(count * sizes[0] * info(format.dtype).bytes, 4)).data(),
          format.dtype};
  for (size_t i = 0; i < before.size(); ++i) data += before[i] * strides[i + 2];
  if (contents == Contents::Copied) fill(x, before, padded, format.filling);
}

// A line is all that lies along the last axis.
void ChannelsLast::fill(const Array& x, std::span<const int64_t> before, const Numbers& padded,
                        uint8_t filling) const {
  const int64_t channels = sizes[1];
  const int64_t line_length = padded.back() * channels;
  const int64_t lines = strides[0] * sizes[0] / line_length;
  const int64_t left = before.back() * channels;
  const int64_t inside = sizes.back() * channels;
  const bool has_more_channels = channels != x.sizes[1];
  const bool is_dense = x.data.dtype == data.dtype && is_channels_last(x) &&
                        x.strides.back() == channels && !has_more_channels;
  const int64_t bytes = info(data.dtype).bytes;
  const auto pad = [&](Elements to, int64_t count) {
    std::memset(to.address, filling, count * bytes);
  };
  share_out(lines, threads_for(lines * line_length / (is_dense ? 12 / bytes : 1)),
            [&](int64_t begin, int64_t end) {
              for (int64_t line = begin; line < end; ++line) {
                const Elements to = Elements(memory_->data(), data.dtype) + line * line_length;
                Elements from = x.data;
                bool is_inside = true;
                int64_t rest = line;
                for (int64_t axis = rank() - 2; axis > 1; rest /= padded[axis--]) {
                  const int64_t at = rest % padded[axis] - before[axis - 2];
                  is_inside = is_inside && at >= 0 && at < sizes[axis];
                  from += is_inside ? at * x.strides[axis] : 0;
                }
                if (!is_inside) {
                  pad(to, line_length);
                  continue;
                }
                from += rest * x.strides[0];
                pad(to, has_more_channels ? line_length : left);
                if (is_dense) {
                  std::memcpy((to + left).address, from.address, inside * bytes);
                } else {
                  copy_rows(from, to + left, {{sizes.back(), x.strides.back(), 0, channels}},
                            {{x.sizes[1], x.strides[1], 0, 1}}, 0, sizes.back());
                }
                pad(to + left + inside, line_length - left - inside);
              }
            });
}

void ChannelsLast::copy_back(const Array& x) const {
  if (!memory_) return;
  Loops pixels;
  for (int64_t axis = 0; axis < rank(); ++axis) {
    if (axis != 1) pixels.push_back({sizes[axis], strides[axis], 0, x.strides[axis]});
  }
  copy_in_parallel(data, x.data, pixels, {{sizes[1], 1, 0, x.strides[1]}});
}

}  // namespace torch_ort::runtime::cpu
