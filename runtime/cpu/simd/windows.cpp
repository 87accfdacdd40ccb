// Windows on channels-last images, a few vectors of channels at a time.

#include <limits>

#include "runtime/cpu/simd/simd.h"

namespace torch_ort::runtime::cpu::CPU_CAPABILITY {
namespace {

enum class Job : uint8_t { Weigh, TakeGreatest, AddToFilter };

// A block's sums take half of the registers. Its windows share each load of a weight.
constexpr int64_t kMostWindows = 4;
constexpr int64_t kMostVectors = kVectorBytes == 64 ? 4 : 2;
// These go through all channels before the next ones begin, so that their image stays in the cache.
constexpr int64_t kWindowsPerRun = 32;

// A filter is padded to whole vectors.
template <Job Kind, int64_t Windows, int64_t Vectors, class... Count>
void visit_tap(std::array<std::array<Floats, Vectors>, Windows>& held, const float* image,
               int64_t step, float* filter, Count... count) {
  unroll<Vectors>([&](auto v) {
    Floats weights = Kind == Job::TakeGreatest ? Floats{} : load(filter + v * kLanes);
    unroll<Windows>([&](auto w) {
      const Floats x = load(image + w * step + v * kLanes, count...);
      if constexpr (Kind == Job::Weigh) held[w][v] += x * weights;
      if constexpr (Kind == Job::TakeGreatest) held[w][v] = Greatest()(held[w][v], x);
      if constexpr (Kind == Job::AddToFilter) weights += x * held[w][v];
    });
    if constexpr (Kind == Job::AddToFilter) store(filter + v * kLanes, weights);
  });
}

// The windows have the same taps. `count` is left out for whole vectors.
template <Job Kind, int64_t Windows, int64_t Vectors, class... Count>
void visit_block(const WindowLine& line, int64_t window, int64_t channel, Count... count) {
  const auto pixel = [&](int64_t w, int64_t v) {
    return line.pixels + (window + w) * line.pixel_step + channel + v * kLanes;
  };
  const auto for_block = [](const auto& action) {
    unroll<Windows>([&](auto w) { unroll<Vectors>([&](auto v) { action(w, v); }); });
  };
  std::array<std::array<Floats, Vectors>, Windows> held;
  for_block([&](auto w, auto v) {
    if constexpr (Kind == Job::AddToFilter) {
      held[w][v] = load(pixel(w, v), count...);
    } else {
      held[w][v] = splat(Kind == Job::Weigh ? 0 : -std::numeric_limits<float>::infinity());
    }
  });
  const std::span<const Tap> taps = line.taps_of(window);
  const int64_t step = Windows == 1 ? 0 : line.step_after(window);
  for (const Tap down : line.vertical) {
    for (const Tap across : taps) {
      visit_tap<Kind, Windows, Vectors>(held, line.image + down.image + across.image + channel,
                                        step, line.filter + down.filter + across.filter + channel,
                                        count...);
    }
  }
  if constexpr (Kind != Job::AddToFilter) {
    for_block([&](auto w, auto v) { store(pixel(w, v), held[w][v], count...); });
  }
}

template <Job Kind>
[[gnu::flatten]] void visit_line(const WindowLine& given) {
  const WindowLine line = given;  // which no store can change
  const int64_t windows = std::ssize(line.bounds) - 1;
  for (int64_t begin = 0; begin < windows; begin += kWindowsPerRun) {
    const int64_t end = std::min(windows, begin + kWindowsPerRun);
    int64_t channel = 0;
    const auto visit = [&]<int64_t Vectors>(auto... count) {
      for (int64_t window = begin, alike = 0; window < end; window += alike) {
        alike = line.count_alike(window, std::min(end, window + kMostWindows));
        unroll<kMostWindows>([&](auto i) {
          if (alike == i + 1) visit_block<Kind, i + 1, Vectors>(line, window, channel, count...);
        });
      }
      channel += Vectors * kLanes;
    };
    while (line.channels - channel >= kMostVectors * kLanes)
      visit.template operator()<kMostVectors>();
    if (line.channels - channel >= 2 * kLanes) visit.template operator()<2>();
    while (channel < line.channels) {
      visit.template operator()<1>(std::min(kLanes, line.channels - channel));
    }
  }
}

}  // namespace

WindowKernels window_kernels() {
  return {visit_line<Job::Weigh>, slider, mixer, visit_line<Job::TakeGreatest>,
          visit_line<Job::AddToFilter>};
}

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
