// Convolutions whose groups of channels are narrower than a vector, and would leave most of one
// idle in a contraction. A vector holds several groups' inputs. There is a sum for each member of a
// group, and only at the end are each group's lanes of that sum added up.

#include "runtime/cpu/kernels/workspace.h"
#include "runtime/cpu/simd/simd.h"
#include "runtime/cpu/simd/transpose.h"

namespace torch_ort::runtime::cpu::CPU_CAPABILITY {
namespace {

// The sums take at most three quarters of the registers.
template <int64_t Width>
constexpr int64_t kMostWindows = std::min<int64_t>(4, (kVectorBytes == 64 ? 24 : 12) / Width);

// Lane i of each group gets the total of that group's lanes in sums[i].
template <size_t Width>
Floats total_by_member(const Floats* sums) {
  if constexpr (Width == 1) {
    return *sums;
  } else {
    constexpr size_t kHalf = Width / 2;
    const Floats low = total_by_member<kHalf>(sums);
    const Floats high = total_by_member<kHalf>(sums + kHalf);
    return alternate<kHalf, 0>(low, high) + alternate<kHalf, kHalf>(low, high);
  }
}

// The windows have the same taps. `count` is left out for whole vectors.
template <int64_t Width, int64_t Windows, class... Count>
void mix_block(const WindowLine& line, int64_t window, int64_t channel, Count... count) {
  const int64_t member_step = round_up(line.channels, kLanes);
  const int64_t step = Windows == 1 ? 0 : line.step_after(window);
  std::array<std::array<Floats, Width>, Windows> sums;
  unroll<Windows * Width>([&](auto i) { sums[i / Width][i % Width] = Floats{}; });
  for (const Tap down : line.vertical) {
    for (const Tap across : line.taps_of(window)) {
      const float* image = line.image + down.image + across.image + channel;
      const float* filter = line.filter + down.filter + across.filter + channel;
      std::array<Floats, Windows> x;
      unroll<Windows>([&](auto w) { x[w] = load(image + w * step, count...); });
      unroll<Width>([&](auto member) {
        const Floats weights = load(filter + member * member_step);
        unroll<Windows>([&](auto w) { sums[w][member] += x[w] * weights; });
      });
    }
  }
  unroll<Windows>([&](auto w) {
    store(line.pixels + (window + w) * line.pixel_step + channel,
          total_by_member<Width>(sums[w].data()), count...);
  });
}

template <int64_t Width>
[[gnu::flatten]] void mix_line(const WindowLine& given) {
  const WindowLine line = given;  // which no store can change
  const int64_t windows = std::ssize(line.bounds) - 1;
  for (int64_t window = 0, alike = 0; window < windows; window += alike) {
    alike = line.count_alike(window, std::min(windows, window + kMostWindows<Width>));
    unroll<kMostWindows<Width>>([&](auto i) {
      if (alike != i + 1) return;
      for_each_vector(line.channels, [&](int64_t channel, auto... count) {
        mix_block<Width, decltype(i)::value + 1>(line, window, channel, count...);
      });
    });
  }
}

}  // namespace

WindowKernels::Mixer mixer(int64_t width) {
  WindowKernels::Mixer found = nullptr;
  unroll<std::bit_width(uint64_t{kLanes}) - 2>([&](auto power) {
    if (width == 2 << power) found = mix_line<(2 << power)>;
  });
  return found;
}

}  // namespace torch_ort::runtime::cpu::CPU_CAPABILITY
