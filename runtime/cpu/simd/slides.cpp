// Depthwise convolutions of the usual filters, with a row of one in the registers. Windows of 3
// taps that are 2 apart overlap too little to gain.

#include "runtime/cpu/simd/simd.h"

namespace torch_ort::runtime::cpu::CPU_CAPABILITY {
namespace {

// The sums and a row of 7 taps just fit the registers.
constexpr int64_t kWindows = 7;
constexpr int64_t kMostVectors = kVectorBytes == 64 ? 2 : 1;

template <int64_t Vectors>
using Sums = std::array<std::array<Floats, Vectors>, kWindows>;

// `start` is the pixel that the first window starts at. `count` is left out for whole vectors.
template <int64_t Taps, int64_t Stride, int64_t Vectors, class... Count>
void add_row(Sums<Vectors>& sums, const float* image, const float* filter, const Slide& slide,
             int64_t start, Count... count) {
  std::array<std::array<Floats, Vectors>, Taps> weights;
  unroll<Taps * Vectors>([&](auto i) {
    weights[i / Vectors][i % Vectors] =
        load(filter + i / Vectors * slide.tap_step + i % Vectors * kLanes);
  });
  unroll<(kWindows - 1) * Stride + Taps>([&](auto pixel) {
    if (static_cast<uint64_t>(start + pixel) >= static_cast<uint64_t>(slide.width)) return;
    unroll<Vectors>([&](auto v) {
      const Floats x = load(image + (start + pixel) * slide.image_step + v * kLanes, count...);
      unroll<kWindows>([&](auto w) {
        constexpr int64_t kTap = decltype(pixel)::value - w * Stride;
        if constexpr (kTap >= 0 && kTap < Taps) sums[w][v] += x * weights[kTap][v];
      });
    });
  });
}

template <int64_t Taps, int64_t Stride, int64_t Vectors, class... Count>
void slide_block(const WindowLine& line, const Slide& slide, int64_t window, int64_t channel,
                 Count... count) {
  Sums<Vectors> sums;
  unroll<kWindows * Vectors>([&](auto i) { sums[i / Vectors][i % Vectors] = Floats{}; });
  for (const Tap down : line.vertical) {
    add_row<Taps, Stride, Vectors>(sums, line.image + down.image + channel,
                                   line.filter + down.filter + slide.first_tap + channel, slide,
                                   slide.start + (line.first_window + window) * Stride, count...);
  }
  unroll<kWindows>([&](auto w) {
    if (window + w + 1 >= std::ssize(line.bounds)) return;
    float* pixel = line.pixels + (window + w) * line.pixel_step + channel;
    unroll<Vectors>([&](auto v) { store(pixel + v * kLanes, sums[w][v], count...); });
  });
}

template <int64_t Taps, int64_t Stride>
[[gnu::flatten]] void slide_line(const WindowLine& given_line, const Slide& given_slide) {
  const WindowLine line = given_line;  // which no store can change
  const Slide slide = given_slide;
  for (int64_t window = 0; window + 1 < std::ssize(line.bounds); window += kWindows) {
    int64_t channel = 0;
    for (; channel + kMostVectors * kLanes <= line.channels; channel += kMostVectors * kLanes) {
      slide_block<Taps, Stride, kMostVectors>(line, slide, window, channel);
    }
    for (; channel < line.channels; channel += kLanes) {
      slide_block<Taps, Stride, 1>(line, slide, window, channel,
                                   std::min(kLanes, line.channels - channel));
    }
  }
}

}  // namespace

WindowKernels::Slider slider(int64_t taps, int64_t stride) {
  if (taps == 3 && stride == 1) return slide_line<3, 1>;
  if (taps == 5 && stride == 1) return slide_line<5, 1>;
  if (taps == 5 && stride == 2) return slide_line<5, 2>;
  return taps == 7 && stride == 1 ? slide_line<7, 1> : nullptr;
}

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
