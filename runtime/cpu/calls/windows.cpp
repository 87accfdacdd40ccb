#include "runtime/cpu/calls/windows.h"

#include <algorithm>

#include "runtime/cpu/calls/loops.h"
#include "runtime/cpu/kernels/dispatch.h"

namespace torch_ort::runtime::cpu {
namespace {

using Contents = ChannelsLast::Contents;
using Kernel = c10::function_ref<void(const WindowLine& line)>;

constexpr int64_t kWindowsAtOnce = 28;  // whole blocks, of 4 windows or of 7

// A filter is held as (taps, members of a group, channels), with the channels padded to whole
// vectors. They are those of the image that it is applied to.
struct Filter {
  Filter(std::span<const int64_t> kernel, int64_t channels, int64_t width = 1)
      : kernel(kernel),
        tap_step(width * round_up(channels, kernels().matrices.lanes)),
        count(tap_step) {
    for (const int64_t size : kernel) count *= size;
  }
  explicit Filter(const Array& weight)
      : Filter(std::span(weight.sizes).subspan(2), weight.sizes[0], weight.sizes[1]) {}

  void read(const Array& weight, float* held, bool is_backward) const {
    const auto [taps, channels] = loops_of(weight, is_backward);
    std::fill_n(held, count, 0.0F);
    copy_in_parallel(weight.data, held, taps, channels);
  }

  void write(const float* held, const Array& weight) const {
    auto [taps, channels] = loops_of(weight, /*is_backward=*/false);
    for (Loops* loops : {&taps, &channels}) {
      for (Loop& loop : *loops) std::swap(loop.a, loop.c);
    }
    copy_in_parallel(held, weight.data, taps, channels);
  }

  // With the weight's strides as `a`, and the held ones as `c`.
  std::pair<Loops, Loops> loops_of(const Array& weight, bool is_backward) const {
    const int64_t width = weight.sizes[1];
    Loops taps{{width, weight.strides[is_backward ? 1 : 0], 0, tap_step / width}};
    int64_t step = count;
    for (int64_t axis = 2; axis < weight.rank(); ++axis) {
      taps.push_back({weight.sizes[axis], weight.strides[axis], 0, step /= weight.sizes[axis]});
    }
    return {taps,
            {{weight.sizes[0] / width, width * weight.strides[0], 0, width},
             {width, weight.strides[is_backward ? 0 : 1], 0, 1}}};
  }

  std::span<const int64_t> kernel;
  int64_t tap_step;
  int64_t count;
};

// For each position of one axis, the taps that fall on the image.
struct Taps {
  std::span<const Tap> at(int64_t position) const {
    return {all.data() + bounds[position], all.data() + bounds[position + 1]};
  }

  std::vector<Tap> all;
  std::vector<int64_t> bounds{0};
};

// Each of `pixels` has a window on `image`. Backward, it has the windows that it is a part of.
class Sweep {
 public:
  Sweep(const Windows& windows, const Filter& filter, const Array& image, const Array& pixels,
        bool is_backward = false)
      : filter_(filter), image_(image), pixels_(pixels) {
    const auto list_taps = [&](size_t axis, int64_t filter_step) {
      const int64_t stride = windows.strides[axis];
      Taps taps;
      for (int64_t position = 0; position < pixels.sizes[axis + 2]; ++position) {
        for (int64_t tap = 0; tap < filter.kernel[axis]; ++tap) {
          const int64_t shift = tap * windows.dilations[axis] - windows.padding[axis];
          if (is_backward && (position - shift) % stride != 0) continue;
          const int64_t at = is_backward ? (position - shift) / stride : position * stride + shift;
          if (at < 0 || at >= image.sizes[axis + 2]) continue;
          taps.all.push_back({at * image.strides[axis + 2], tap * filter_step});
        }
        taps.bounds.push_back(std::ssize(taps.all));
      }
      return taps;
    };
    across_ = list_taps(filter.kernel.size() - 1, filter.tap_step);
    down_ = filter.kernel.size() == 2 ? list_taps(0, filter.kernel[1] * filter.tap_step)
                                      : Taps{{{0, 0}}, {0, 1}};
    // With few rows, as of one sound, each is cut into lines: about four for each further thread.
    const int64_t rows = pixels.sizes[0] * height();
    threads_ = threads_for(rows * width() * filter.count / 8);
    const int64_t parts = divide_up(1 + 4 * (threads_ - 1), rows);
    length_ = std::min(width(), round_up(divide_up(width(), parts), kWindowsAtOnce));
  }

  int64_t lines() const { return pixels_.sizes[0] * height() * divide_up(width(), length_); }
  int64_t threads() const { return std::min(lines(), threads_); }
  int64_t length() const { return length_; }

  void run(Kernel kernel, float* weights, int64_t begin, int64_t end) const {
    for (int64_t line = begin; line < end; ++line) {
      const auto [rest, part] = std::div(line, divide_up(width(), length_));
      const auto [sample, row] = std::div(rest, height());
      const int64_t first = part * length_;
      const int64_t step = pixels_.strides.back();
      float* pixels =
          pixels_.data.floats() + sample * pixels_.strides[0] + row * pixels_.strides[2];
      kernel({image_.data.floats() + sample * image_.strides[0], weights, pixels + first * step,
              step, pixels_.sizes[1], down_.at(row), across_.all.data(),
              std::span(across_.bounds).subspan(first, std::min(length_, width() - first) + 1),
              first});
    }
  }

  void run(Kernel kernel, float* weights) const {
    balance(lines(), threads(), [&](int64_t /*thread*/, int64_t begin, int64_t end) {
      run(kernel, weights, begin, end);
    });
  }

 private:
  int64_t height() const { return std::ssize(down_.bounds) - 1; }
  int64_t width() const { return pixels_.sizes.back(); }

  const Filter& filter_;
  const Array& image_;
  const Array& pixels_;
  Taps down_;
  Taps across_;
  int64_t threads_;
  int64_t length_;  // the most windows in a line
};

void weigh(const Windows& windows, const Array& from, const Array& weight, const Array& to,
           bool is_backward) {
  const Filter filter(weight);
  const Workspace weights(filter.count);
  filter.read(weight, weights.data(), is_backward);
  const ChannelsLast image(from);
  const ChannelsLast pixels(to, Contents::Unset);
  const Sweep sweep(windows, filter, image, pixels, is_backward);
  const int64_t taps = filter.kernel.back();
  const int64_t stride = windows.strides.back();
  const auto slider = kernels().windows.slider(taps, stride);
  if (const auto mixer = kernels().windows.mixer(weight.sizes[1])) {
    sweep.run(mixer, weights.data());
  } else if (slider == nullptr || windows.dilations.back() != 1 || (is_backward && stride != 1)) {
    sweep.run(kernels().windows.weigh, weights.data());
  } else {
    Slide slide{-windows.padding.back(), image.sizes.back(), image.strides.back(), 0,
                filter.tap_step};
    if (is_backward) {
      slide.start = windows.padding.back() - (taps - 1);
      slide.first_tap = (taps - 1) * std::exchange(slide.tap_step, -filter.tap_step);
    }
    sweep.run([&](const WindowLine& line) { slider(line, slide); }, weights.data());
  }
  pixels.copy_back(to);
}

}  // namespace

void filter_channels(const Windows& windows, const Array& input, const Array& weight,
                     const Array& output) {
  weigh(windows, input, weight, output, /*is_backward=*/false);
}

void spread_channels(const Windows& windows, const Array& grad, const Array& weight,
                     const Array& input) {
  weigh(windows, grad, weight, input, /*is_backward=*/true);
}

// Each thread sums a few lines at a time, and adds that to its total. No sum then gets very long.
void correlate_channels(const Windows& windows, const Array& input, const Array& grad,
                        const Array& weight) {
  const Filter filter(weight);
  const ChannelsLast image(input);
  const ChannelsLast pixels(grad);
  const Sweep sweep(windows, filter, image, pixels);
  const int64_t threads = sweep.threads();
  const int64_t lines_at_once = divide_up(512, sweep.length());
  const Workspace totals(threads * filter.count);
  const auto add = [&](float* total, const float* part) {
    kernels().matrices.add(total, part, filter.count);
  };
  share_out(threads, threads, [&](int64_t first, int64_t last) {
    auto* part = static_cast<float*>(thread_memory(filter.count * 4));
    for (int64_t thread = first; thread < last; ++thread) {
      float* total = totals.data() + thread * filter.count;
      std::fill_n(total, filter.count, 0.0F);
      const int64_t end = sweep.lines() * (thread + 1) / threads;
      for (int64_t line = sweep.lines() * thread / threads; line < end; line += lines_at_once) {
        std::fill_n(part, filter.count, 0.0F);
        sweep.run(kernels().windows.add_to_filter, part, line, std::min(end, line + lines_at_once));
        add(total, part);
      }
    }
  });
  for (int64_t i = 1; i < threads; ++i) add(totals.data(), totals.data() + i * filter.count);
  filter.write(totals.data(), weight);
}

void pool_maxima(const graph::Node& node, Arrays arrays) {
  const ChannelsLast image(arrays[0]);
  const ChannelsLast pixels(arrays[1], Contents::Unset);
  const Filter filter(node.attribute<graph::Ints>("kernel_shape"), image.sizes[1]);
  Sweep(Windows(node), filter, image, pixels).run(kernels().windows.take_greatest, nullptr);
  pixels.copy_back(arrays[1]);
}

}  // namespace torch_ort::runtime::cpu
