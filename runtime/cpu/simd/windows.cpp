// Windows on channels-last images, a few vectors of channels at a time.

#include <limits>

#include "runtime/cpu/simd/simd.h"

namespace torch_ort::runtime::cpu::CPU_CAPABILITY {
namespace {

enum class Job : uint8_t { Weigh, TakeGreatest, AddToFilter };

// `count` is left out for whole vectors.
template <Job Kind, int64_t Vectors, class... Count>
void visit_window(const WindowLine& line, int64_t window, int64_t channel, Count... count) {
  float* pixel = line.pixels + window * line.pixel_step + channel;
  std::array<Floats, Vectors> held;
  unroll<Vectors>([&](auto v) {
    if constexpr (Kind == Job::AddToFilter) {
      held[v] = load(pixel + v * kLanes, count...);
    } else {
      held[v] = splat(Kind == Job::Weigh ? 0 : -std::numeric_limits<float>::infinity());
    }
  });
  const std::span taps(line.horizontal + line.bounds[window],
                       line.horizontal + line.bounds[window + 1]);
  for (const Tap down : line.vertical) {
    const float* image = line.image + down.image + channel;
    float* filter = line.filter + down.filter + channel;
    for (const Tap across : taps) {
      unroll<Vectors>([&](auto v) {
        const Floats x = load(image + across.image + v * kLanes, count...);
        // A filter is padded to whole vectors.
        float* weights = filter + across.filter + v * kLanes;
        if constexpr (Kind == Job::Weigh) held[v] += x * load(weights);
        if constexpr (Kind == Job::TakeGreatest) held[v] = Greatest()(held[v], x);
        if constexpr (Kind == Job::AddToFilter) store(weights, load(weights) + x * held[v]);
      });
    }
  }
  if constexpr (Kind != Job::AddToFilter) {
    unroll<Vectors>([&](auto v) { store(pixel + v * kLanes, held[v], count...); });
  }
}

template <Job Kind>
[[gnu::flatten]] void visit_line(const WindowLine& given) {
  const WindowLine line = given;  // which no store can change
  for (int64_t window = 0; window + 1 < std::ssize(line.bounds); ++window) {
    int64_t channel = 0;
    const auto visit = [&]<int64_t Vectors>() {
      for (; channel + Vectors * kLanes <= line.channels; channel += Vectors * kLanes) {
        visit_window<Kind, Vectors>(line, window, channel);
      }
    };
    visit.template operator()<6>();
    visit.template operator()<3>();
    visit.template operator()<2>();
    visit.template operator()<1>();
    if (channel < line.channels)
      visit_window<Kind, 1>(line, window, channel, line.channels - channel);
  }
}

}  // namespace

WindowKernels window_kernels() {
  return {visit_line<Job::Weigh>, visit_line<Job::TakeGreatest>, visit_line<Job::AddToFilter>};
}

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
